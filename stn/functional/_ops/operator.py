"""An operator, and the route that a call takes to its kernel.

======================================  ===========================================================
The call is made                        It goes to
======================================  ===========================================================
while exporting or tracing              standard operators (`exported`)
while compiling                         the registered operator
on DTensors                             their local parts, by the routes below
under torch.func or forward mode        an autograd.Function with vmap and jvp rules
under two levels of forward mode        the twin: a Function's jvp rule isn't differentiated again
on other subclasses, with a gradient    the registered operator
on plain tensors, with no mode active   the native call path, if it is built: kernels and node
with a gradient to track                a plain autograd.Function, which costs a third as much
otherwise                               the kernel
======================================  ===========================================================

A call's checks and parameters depend only on shapes, strides, dtypes and options, so they are
worked out once and kept as a program, which either path can run. On a GPU, kernels that are new to
the card must first agree with the twin (`first_use`).
"""

from __future__ import annotations

import ctypes
import functools
import marshal
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from stn._base import torch_private
from stn._base.devices import mesh_of, on_local_parts
from stn.backends import _calls, _select
from stn.backends._base import Backend, Unavailable
from stn.backends._cuda._backend import Launches
from stn.backends._program import ALIGNMENT, COPY, Program, Record
from stn.functional._arguments import refuse
from stn.functional._ops import derivatives, first_use

Copies = dict[str, torch.memory_format]

_LIBRARY = torch.library.Library("stn", "DEF")
_MOST_PLANS = 4096
_plans = _select.plans
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN_TYPES and torch_private.has_plain_keys(tensor)


def is_plain_eager(tensor: Tensor) -> bool:
    """Whether the tensor's values may steer Python code."""
    return not (torch.compiler.is_compiling() or torch.jit.is_tracing()) and _is_plain(tensor)


class _Plan(NamedTuple):
    outputs: list[Tensor]  # examples
    program: Program | None = None  # without one, the twin serves
    native: bool = False  # whether the native call path may run the program
    lasts_while: Callable[[], bool] | None = None  # unless it is for good


class Operator(ABC):
    """A kernel with all that torch needs round it.

    Methods take the arguments of `schema`, whose tensors come first. Those that return outputs
    return one tensor, or a tuple whose further members have no derivative.
    """

    name: ClassVar[str]
    kernel: ClassVar[str]
    schema: ClassVar[str]
    tensors: ClassVar[tuple[str, ...]]  # their names in messages
    by_batch: ClassVar[bool] = True  # whether it treats each sample alone, whatever its options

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
    def describe(self, output: Tensor, *args: Any) -> ctypes.Structure:
        """The kernel's parameters, for its first output and inputs that `rearrange` has seen to."""

    @abstractmethod
    def twin(self, *args: Any) -> Any:
        """The outputs in plain, differentiable torch."""

    def exported(self, *args: Any) -> Any:
        return self.twin(*args)

    def rearrange(self, output: Tensor, *args: Any) -> Copies:
        """The inputs, by name, that the kernel can't read as they lie, and what it can read."""
        return {}

    def keep(self, outputs: Any, *args: Any) -> tuple[Sequence[Tensor], Any]:
        """What `backward` needs: tensors, and anything else."""
        return args[: self.count], args[self.count :]

    def backward(
        self, grad: Tensor, needed: Sequence[bool], kept: Sequence[Tensor], notes: Any
    ) -> Sequence[Tensor | None]:
        """The gradients of the input tensors."""
        return derivatives.reference_gradients(self, grad, needed, (*kept, *notes))

    def tangent(self, tangents: Sequence[Any], extras: Sequence[Tensor], *args: Any) -> Tensor:
        """The derivative of the first output in forward mode. `extras` are the other outputs."""
        return derivatives.reference_tangent(self, tangents, args)

    def batched(self, size: int, dims: Sequence[int | None], *args: Any) -> Any:
        """The outputs under vmap, with its dimension first. By default it joins the batch."""
        merged, batch = derivatives.merge_batches(size, dims, args[: self.count])
        return derivatives.split_batch(self(*merged, *args[self.count :]), size, batch)

    def tracked(self, *args: Any) -> Any:
        """The outputs, with derivatives."""
        if not torch_private.is_transformed():
            outputs = self._natively(args)
            return self._plain_function(*args) if outputs is None else outputs
        if torch_private.forward_levels() > 1:
            return self._checked_reference(*args)
        return self._transform_function(*args)

    # The routes.

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_compiling():
            if not torch_private.is_exporting():
                return self.registered(*args)
        elif not torch_private.get_tracing_state():
            has_subclass = False
            for tensor in args[: self.count]:
                if type(tensor) not in _PLAIN_TYPES:
                    if mesh_of(tensor):
                        return self._distributed(args[: self.count], args[self.count :])
                    has_subclass = True
            if torch_private.is_transformed():
                return self.tracked(*args)
            if self._needs_gradient(args):
                # A subclass wraps the result in a view. Were that made inside the autograd
                # function, nobody could change the result in place.
                return self.registered(*args) if has_subclass else self.tracked(*args)
            outputs = self._natively(args)
            return self.untracked(*args) if outputs is None else outputs
        self.check_call(*args)
        return self.exported(*args)

    def untracked(self, *args: Any) -> Any:
        if torch_private.len_torch_dispatch_stack():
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

    def _distributed(self, tensors: Sequence[Tensor], options: Sequence[Any]) -> Any:
        return on_local_parts(lambda *local: self(*local, *options), tensors, self.by_batch)

    def _natively(self, args: Sequence[Any]) -> Any:
        extension = _calls.extension
        return None if extension is None else extension.call_operator(self, args)

    def _check_tensors(self, args: Sequence[Any]) -> None:
        first, *_ = args
        for name, tensor in zip(self.tensors, args, strict=False):
            if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
                refuse(name, "be dense", "a sparse, nested, quantized or MKL-DNN tensor")
            if tensor.device != first.device:
                refuse(
                    name, f"be on the device of {self.tensors[0]}, {first.device}", tensor.device
                )

    def _needs_gradient(self, args: Sequence[Any]) -> bool:
        if torch.is_grad_enabled():
            for tensor in args[: self.count]:
                if tensor.requires_grad:
                    return True
        return False

    def _checked_reference(self, *args: Any) -> Any:
        self.check_call(*args)
        return self.twin(*args)

    def _fake(self, *args: Any) -> Any:
        self.check_call(*args)
        return self.allocate(*args)

    def _registered_autograd(self, *args: Any) -> Any:
        # This deep in the dispatcher a Function can't take part in torch.func, but the twin can.
        if torch_private.is_transformed():
            return self._checked_reference(*args)
        if self._needs_gradient(args):
            return self.tracked(*args)
        with torch_private.below_autograd():
            return self.registered(*args)

    def _run(self, *args: Any) -> Any:
        """The kernels alone, on plain tensors."""
        extension = _calls.extension
        if extension is not None and (outputs := extension.run_kernels(self, args)) is not None:
            return outputs
        if _calls.waiting and _calls.is_time_to_look(args[0].device):
            _select.want_native_calls(args[0].device)
        count = self.count
        # Both forms tell 0.0 from -0.0 and 1 from True, and find NaN equal to itself.
        try:
            options: object = marshal.dumps(args[count:], 2)
        except ValueError:  # the quicker one takes only Python's own types
            options = repr(args[count:])
        key: tuple[Any, ...] = (self, options, torch_private.get_deterministic_algorithms())
        for tensor in args[:count]:
            address = tensor.data_ptr()  # a freed storage lies at 0
            freed = address == tensor.storage_offset() * tensor.itemsize
            aligned = None if freed else address % ALIGNMENT == 0
            key += (tensor.shape, tensor.stride(), tensor.dtype, tensor.device, aligned)
        run = _plans.get(key)
        if run is None:
            plan = self._plan(args)
            run = plan.program.run if plan.program else _reference_runner(self, plan.outputs)
            if plan.lasts_while:
                run = functools.partial(self._run_while, plan.lasts_while, run)
            if len(_plans) >= _MOST_PLANS:
                _plans.clear()
            _plans[key] = run
        return run(*args)

    def _run_while(self, lasts: Callable[[], bool], run: Callable[..., Any], *args: Any) -> Any:
        if lasts():
            return run(*args)
        _select.forget_plans()  # the native call path's too, which has left this call to Python
        return self._run(*args)

    # Planning.

    def record(self, args: Sequence[Any], tracked: bool) -> Record | None:
        """The plan for ``kernels/calls/replay.h``, or None to leave such calls to Python."""
        with torch.no_grad():
            inputs = [tensor.detach() for tensor in args[: self.count]]  # now all different
            args = (*inputs, *args[self.count :])
            outputs, program, native, _ = self._plan(args)
        record = program.record() if program and native else None
        tracked &= outputs[0].is_floating_point() or outputs[0].is_complex()
        if record is None or not tracked:
            return record and record | {"node": "", "kept": [], "rule": None}
        kept, notes = self.keep(outputs[0] if len(outputs) == 1 else tuple(outputs), *args)
        places = {id(tensor): i for i, tensor in enumerate((*inputs, *outputs))}
        return record | {
            "node": f"Stn{type(self).__name__}Backward",
            "kept": [places[id(tensor)] for tensor in kept],
            "rule": lambda grad, needed, kept: tuple(self.backward(grad, needed, kept, notes)),
        }

    def _plan(self, args: Sequence[Any]) -> _Plan:
        inputs, outputs = args[: self.count], self.empty_outputs(args)
        for name, tensor in zip(self.tensors, inputs, strict=True):
            if tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0:
                refuse(name, "have memory", "a tensor whose storage was freed")
        device = outputs[0].device
        backend = _select.choose(device.type).native
        is_empty = any(t.numel() == 0 for t in (*inputs, *outputs))
        if backend is None or not backend.has(self.kernel) or is_empty:
            return _Plan(outputs)
        try:
            program, launches = self.program(args, outputs, backend)
            leave = launches and first_use.ask(self, args, outputs, launches)
        except Unavailable as error:
            _select.fall_back(device.type, error)
            return _Plan(outputs)
        if leave is first_use.Permission.REFUSED:
            return _Plan(outputs)
        if launches and leave is first_use.Permission.AFTER_CAPTURE:
            return _Plan(outputs, lasts_while=launches.gpu.is_capturing)
        return _Plan(outputs, program, _calls.choose(device, backend).name == "native")

    def empty_outputs(self, args: Sequence[Any]) -> list[Tensor]:
        """Also checks the arguments."""
        outputs = self._fake(*args)
        return [outputs] if isinstance(outputs, Tensor) else list(outputs)

    def program(
        self, args: Sequence[Any], outputs: Sequence[Tensor], backend: Backend
    ) -> tuple[Program, Launches | None]:
        """The steps of a checked call, none of whose tensors is empty."""
        inputs = list(args[: self.count])
        program = Program(inputs, outputs)
        buffers = [*program.inputs, *program.outputs]
        names = re.findall(r"Tensor (\w+)", self.schema)
        for name, form in self.rearrange(outputs[0], *args).items():
            i = names.index(name)
            inputs[i] = copy = torch.empty_like(inputs[i], memory_format=form)
            buffers[i] = program.new(copy.shape, copy.stride(), copy.dtype)
            program.add(COPY, buffers[i], program.inputs[i])
        params = self.describe(outputs[0], *inputs, *args[self.count :])
        return program, backend.plan(program, self.kernel, params, buffers)


class Gradients(Operator):
    """An operator that only backward passes call. Its own derivatives are those of its twin."""

    def tracked(self, *args: Any) -> Any:
        return self._checked_reference(*args)


def _reference_runner(op: Operator, examples: Sequence[Tensor]) -> Callable[..., Any]:
    """Gives the twin's results, laid out as the kernel's would be."""
    layouts = [(t.shape, t.stride(), t.dtype) for t in examples]
    device, single = examples[0].device, len(examples) == 1

    def run(*args: Any) -> Any:
        outputs = [torch.empty_strided(s, t, dtype=dtype, device=device) for s, t, dtype in layouts]
        if outputs[0].numel() > 0:
            with torch.autocast(device.type, enabled=False):
                results = op.twin(*args)
            for output, result in zip(outputs, [results] if single else results, strict=True):
                output.copy_(result)
        return outputs[0] if single else tuple(outputs)

    return run
