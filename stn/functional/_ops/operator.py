"""An operator, and the route that a call takes to its kernel.

======================================  ===========================================================
The call is made                        It goes to
======================================  ===========================================================
while exporting or tracing              standard operators (`exported`)
while compiling                         the registered operator
under torch.func or forward mode        an autograd.Function with vmap and jvp rules
under two levels of forward mode        the twin: a Function's jvp rule isn't differentiated again
with a gradient to track                a plain autograd.Function, which costs a third as much
otherwise                               the kernel
======================================  ===========================================================

A call's checks and parameters depend only on shapes, strides, dtypes and options, so they are
worked out once and kept as a plan.
"""

from __future__ import annotations

import ctypes
import marshal
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from stn.backends import _select
from stn.backends._base import Unavailable
from stn.functional._arguments import refuse
from stn.functional._ops import derivatives

Plan = Callable[[Sequence[Any]], Any]
Rearrange = Callable[[Tensor], Tensor]

_LIBRARY = torch.library.Library("stn", "DEF")
_MOST_PLANS = 4096
_plans = _select.plans
_dispatch_keys = torch._C._dispatch_keys


def _plain_key_sets() -> frozenset[int]:
    """The dispatch keys of tensors that are just strided memory, in and out of inference mode."""
    key = torch._C.DispatchKey
    found = []
    for device in ("CPU", "CUDA"):
        keys = torch._C.DispatchKeySet(getattr(key, device)).add(getattr(key, f"Autocast{device}"))
        found += [keys, keys.add(key.ADInplaceOrView).add(getattr(key, f"Autograd{device}"))]
    return frozenset(keys.raw_repr() for keys in found)


_PLAIN_KEYS = _plain_key_sets()
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN_TYPES and _dispatch_keys(tensor).raw_repr() in _PLAIN_KEYS


def is_plain_eager(tensor: Tensor) -> bool:
    """Whether the tensor's values may steer Python code."""
    return not (torch.compiler.is_compiling() or torch.jit.is_tracing()) and _is_plain(tensor)


def _is_transformed() -> bool:
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


class Operator(ABC):
    """A kernel with all that torch needs round it.

    Methods take the arguments of `schema`, whose tensors come first. Those that return outputs
    return one tensor, or a tuple whose further members have no derivative.
    """

    name: ClassVar[str]
    kernel: ClassVar[str]
    schema: ClassVar[str]
    tensors: ClassVar[tuple[str, ...]]  # their names in messages

    def __init__(self) -> None:
        self.count = len(self.tensors)
        _LIBRARY.define(self.name + self.schema, tags=(torch.Tag.needs_exact_strides,))
        self.registered = getattr(torch.ops.stn, self.name).default
        _LIBRARY.impl(self.name, self._run, "CompositeExplicitAutograd")
        _LIBRARY.impl(self.name, self._registered_autograd, "Autograd")
        torch.library.register_fake(self.registered, self._fake, lib=_LIBRARY)
        torch.library.register_vmap(self.registered, self.vmap_rule, lib=_LIBRARY)
        self._plain_function = derivatives.plain_function(self)
        self._transform_function = derivatives.transform_function(self)

    # What each operator defines.

    @abstractmethod
    def check(self, *args: Any) -> None:
        """Refuse bad arguments. Whatever passes must be safe for the kernel."""

    @abstractmethod
    def allocate(self, *args: Any) -> Any:
        """The empty outputs."""

    @abstractmethod
    def describe(self, outputs: Sequence[Tensor], *args: Any) -> ctypes.Structure:
        """The kernel's parameters, for inputs that `rearrange` has seen to."""

    @abstractmethod
    def twin(self, *args: Any) -> Any:
        """The outputs in plain, differentiable torch."""

    def exported(self, *args: Any) -> Any:
        return self.twin(*args)

    def rearrange(self, output: Tensor, *args: Any) -> dict[int, Rearrange]:
        """How to copy those inputs, by position, that the kernel can't read as they lie."""
        return {}

    def keep(self, outputs: Any, *args: Any) -> tuple[Sequence[Tensor], Any]:
        """What `backward` needs: tensors, and anything else."""
        return args[: self.count], args[self.count :]

    def backward(
        self, grad: Tensor, needed: Sequence[bool], kept: Sequence[Tensor], notes: Any
    ) -> Sequence[Tensor | None]:
        """The gradients of the input tensors."""
        return derivatives.twin_gradients(self, grad, needed, (*kept, *notes))

    def tangent(self, tangents: Sequence[Any], extras: Sequence[Tensor], *args: Any) -> Tensor:
        """The derivative of the first output in forward mode. `extras` are the other outputs."""
        return derivatives.twin_tangent(self, tangents, args)

    def batched(self, size: int, dims: Sequence[int | None], *args: Any) -> Any:
        """The outputs under vmap, with its dimension first. By default it joins the batch."""
        merged, batch = derivatives.merge_batches(size, dims, args[: self.count])
        return derivatives.split_batch(self(*merged, *args[self.count :]), size, batch)

    def tracked(self, *args: Any) -> Any:
        """The outputs, with derivatives."""
        if not _is_transformed():
            return self._plain_function(*args)
        if derivatives.forward_levels() > 1:
            return self._checked_twin(*args)
        return self._transform_function(*args)

    # The routes.

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_compiling():
            # Some versions of Dynamo take `is_exporting()` to be true whenever they trace.
            if not torch.compiler._is_exporting_flag:
                return self.registered(*args)
        elif not torch._C._get_tracing_state():
            if self._needs_gradient(args) or _is_transformed():
                return self.tracked(*args)
            return self.untracked(*args)
        self.check_call(*args)
        return self.exported(*args)

    def untracked(self, *args: Any) -> Any:
        if torch._C._len_torch_dispatch_stack():
            return self.registered(*args)
        for tensor in args[: self.count]:
            if not _is_plain(tensor):
                self._check_tensors(args)
                return self.registered(*args)
        return self._run(*args)

    def check_call(self, *args: Any) -> None:
        self._check_tensors(args)
        self.check(*args)

    def vmap_rule(self, info: Any, dims: Sequence[Any], *args: Any) -> tuple[Any, Any]:
        outputs = self.batched(info.batch_size, dims[: self.count], *args)
        return outputs, (0,) * len(outputs) if isinstance(outputs, tuple) else 0

    def _check_tensors(self, args: Sequence[Any]) -> None:
        for name, tensor in zip(self.tensors, args, strict=False):
            if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
                refuse(name, "be dense", "a sparse, nested, quantised or MKL-DNN tensor")
            if tensor.device != args[0].device:
                refuse(
                    name, f"be on the device of {self.tensors[0]}, {args[0].device}", tensor.device
                )

    def _needs_gradient(self, args: Sequence[Any]) -> bool:
        if torch.is_grad_enabled():
            for tensor in args[: self.count]:
                if tensor.requires_grad:
                    return True
        return False

    def _checked_twin(self, *args: Any) -> Any:
        self.check_call(*args)
        return self.twin(*args)

    def _fake(self, *args: Any) -> Any:
        self.check_call(*args)
        return self.allocate(*args)

    def _registered_autograd(self, *args: Any) -> Any:
        # This deep in the dispatcher a Function can't take part in torch.func, but the twin can.
        if _is_transformed():
            return self._checked_twin(*args)
        if self._needs_gradient(args):
            return self.tracked(*args)
        with torch._C._AutoDispatchBelowAutograd():
            return self.registered(*args)

    def _run(self, *args: Any) -> Any:
        count = self.count
        # Both forms tell 0.0 from -0.0 and 1 from True, and find NaN equal to itself.
        try:
            key: tuple[Any, ...] = (self, marshal.dumps(args[count:], 2))
        except ValueError:  # the quicker one takes only Python's own types
            key = (self, repr(args[count:]))
        for tensor in args[:count]:
            key += (tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
        plan = _plans.get(key)
        if plan is None:
            plan = self._plan(args)
            if len(_plans) >= _MOST_PLANS:
                _plans.clear()
            _plans[key] = plan
        return plan(args)

    def _plan(self, args: Sequence[Any]) -> Plan:
        count, device = self.count, args[0].device
        examples = self._fake(*args)
        single = isinstance(examples, Tensor)
        examples = [examples] if single else list(examples)
        layouts = [(tuple(t.shape), t.stride(), t.dtype) for t in examples]

        def allocate() -> list[Tensor]:
            return [
                torch.empty_strided(s, t, dtype=dtype, device=device) for s, t, dtype in layouts
            ]

        def run_twin(args: Sequence[Any]) -> Any:
            outputs = allocate()
            if outputs[0].numel() > 0:
                with torch.autocast(device.type, enabled=False):
                    results = self.twin(*args)
                for output, result in zip(outputs, [results] if single else results, strict=True):
                    output.copy_(result)
            return outputs[0] if single else tuple(outputs)

        native = _select.choose(device.type).native
        if native is None or any(t.numel() == 0 for t in (*args[:count], *examples)):
            return run_twin

        copies = self.rearrange(examples[0], *args)
        inputs = [copies[i](t) if i in copies else t for i, t in enumerate(args[:count])]
        params = self.describe(examples, *inputs, *args[count:])
        try:
            launch = native.prepare(self.kernel, params, inputs + examples)
        except Unavailable as error:
            _select.fall_back(device.type, error)
            return run_twin

        shape, strides, dtype = layouts[0]
        usual = single and dtype == args[0].dtype and not copies

        def run_kernel(args: Sequence[Any]) -> Any:
            if usual:  # a microsecond quicker
                buffers = [*args[:count], args[0].new_empty_strided(shape, strides)]
            else:
                buffers = [*args[:count], *allocate()]
                for i, copy in copies.items():
                    buffers[i] = copy(buffers[i])
            try:
                launch(buffers)
            except Unavailable as error:
                _select.fall_back(device.type, error)
                return run_twin(args)
            return buffers[count] if single else tuple(buffers[count:])

        return run_kernel
