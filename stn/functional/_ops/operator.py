"""The base class of the operators, which routes each call to an implementation.

The first case that applies determines what runs:

1. During export or tracing, standard torch operators run (see `exported`).
2. Under torch.compile, the operator that is registered in `torch.ops.stn` runs.
3. If an input is a DTensor, the call is repeated on the local shards, and the cases below apply.
4. Under two nested levels of forward-mode differentiation, the reference implementation runs,
   because torch cannot differentiate a jvp rule.
5. Under torch.func or forward mode, an autograd.Function with vmap and jvp rules runs.
6. If an input is another tensor subclass and a gradient is needed, the registered operator runs.
7. If the tensors are plain, no torch mode is active and the C++ extension is built, the extension
   runs the call. It has its own autograd node.
8. If a gradient is needed, an autograd.Function without vmap and jvp rules runs. Its overhead is a
   third of that in case 5.
9. Otherwise, the kernel runs directly.

The validation of a call and the kernel's parameters depend only on shapes, strides, dtypes and
options. They are computed once and cached as a `Program`, which either Python or the C++ extension
can run. Before a kernel is first used on a GPU model, `first_use` compares it with the reference
implementation.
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
_MAX_PLANS = 4096
_plans = _select.plans
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN_TYPES and torch_private.has_plain_keys(tensor)


def is_plain_eager(tensor: Tensor) -> bool:
    """Return whether this is a plain tensor, and torch is neither compiling nor tracing."""
    return not (torch.compiler.is_compiling() or torch.jit.is_tracing()) and _is_plain(tensor)


class _Plan(NamedTuple):
    """A cached decision on how to run an operator, for given tensor layouts and options."""

    outputs: list[Tensor]  # uninitialized tensors with the outputs' shapes, strides and dtypes
    program: Program | None = None  # None means that the reference implementation runs
    native: bool = False  # whether the C++ extension may run the program
    # Normally None. If it is set, it is called before each use of this plan, and the plan is
    # discarded once it returns False.
    valid_while: Callable[[], bool] | None = None


class Operator(ABC):
    """A kernel together with its validation, derivatives and registration in torch.

    The methods take the arguments that `schema` declares, with the tensors first. An operator
    returns one tensor or a tuple of tensors. In a tuple, only the first tensor is differentiable.
    """

    name: ClassVar[str]
    kernel: ClassVar[str]
    schema: ClassVar[str]
    tensors: ClassVar[tuple[str, ...]]  # the tensor arguments' names, as error messages show them
    # True if the operator processes each sample of a batch independently, for all option values.
    by_batch: ClassVar[bool] = True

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

    # Methods that subclasses define or override.

    @abstractmethod
    def check(self, *args: Any) -> None:
        """Raise an error for invalid arguments, including any that could crash the kernel."""

    @abstractmethod
    def allocate(self, *args: Any) -> Any:
        """Return uninitialized output tensors."""

    @abstractmethod
    def describe(self, output: Tensor, *args: Any) -> ctypes.Structure:
        """Return the kernel's parameter struct.

        `output` is the first output. Any input that `rearrange` listed has already been copied to
        the memory format that the kernel needs.
        """

    @abstractmethod
    def reference(self, *args: Any) -> Any:
        """Compute the outputs with plain, differentiable torch operations."""

    def exported(self, *args: Any) -> Any:
        """Compute the outputs with standard torch operators, for use during export or tracing."""
        return self.reference(*args)

    def rearrange(self, output: Tensor, *args: Any) -> Copies:
        """Return the inputs that must be copied before the kernel can read them.

        The result maps each such input's name to the memory format of its copy.
        """
        return {}

    def keep(self, outputs: Any, *args: Any) -> tuple[Sequence[Tensor], Any]:
        """Return the tensors and the non-tensor values to save for `backward`."""
        return args[: self.count], args[self.count :]

    def backward(
        self, grad: Tensor, needed: Sequence[bool], kept: Sequence[Tensor], saved_options: Any
    ) -> Sequence[Tensor | None]:
        """Return the gradient of each input tensor, using the values that `keep` saved."""
        return derivatives.reference_gradients(self, grad, needed, (*kept, *saved_options))

    def tangent(self, tangents: Sequence[Any], extras: Sequence[Tensor], *args: Any) -> Tensor:
        """Return the first output's forward-mode derivative. `extras` are the other outputs."""
        return derivatives.reference_tangent(self, tangents, args)

    def batched(self, size: int, dims: Sequence[int | None], *args: Any) -> Any:
        """Compute the outputs under vmap. The mapped dimension comes first in each output.

        The default implementation merges the mapped dimension into the batch dimension, calls the
        operator once, and separates the two dimensions again.
        """
        merged, batch = derivatives.merge_batches(size, dims, args[: self.count])
        return derivatives.split_batch(self(*merged, *args[self.count :]), size, batch)

    def tracked(self, *args: Any) -> Any:
        """Compute the outputs in a way that autograd and torch.func can differentiate."""
        if not torch_private.is_transformed():
            outputs = self._natively(args)
            return self._plain_function(*args) if outputs is None else outputs
        if torch_private.forward_levels() > 1:
            return self._checked_reference(*args)
        return self._transform_function(*args)

    # Methods that route a call to an implementation.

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
                # If an input is a tensor subclass, the result is converted to that subclass, which
                # creates a view. torch forbids in-place changes to a view that was created inside
                # an autograd.Function. So call the registered operator for such inputs, because the
                # view is then created outside the autograd.Function.
                return self.registered(*args) if has_subclass else self.tracked(*args)
            outputs = self._natively(args)
            return self.untracked(*args) if outputs is None else outputs
        self.check_call(*args)
        return self.exported(*args)

    def untracked(self, *args: Any) -> Any:
        """Compute the outputs without recording them for autograd."""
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
        """Run the call through the C++ extension, or return None if Python must handle it."""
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
        return self.reference(*args)

    def _fake(self, *args: Any) -> Any:
        self.check_call(*args)
        return self.allocate(*args)

    def _registered_autograd(self, *args: Any) -> Any:
        # torch's dispatcher calls this method for the Autograd key. torch.func cannot handle an
        # autograd.Function that is called from inside the dispatcher. So if a torch.func transform
        # may be active, use the reference implementation.
        if torch_private.is_transformed():
            return self._checked_reference(*args)
        if self._needs_gradient(args):
            return self.tracked(*args)
        with torch_private.below_autograd():
            return self.registered(*args)

    def _run(self, *args: Any) -> Any:
        """Run the operator on plain tensors without autograd.

        The first call validates the arguments and computes the kernel's parameters. Later calls
        with the same tensor layouts and options reuse those results.
        """
        extension = _calls.extension
        if extension is not None and (outputs := extension.run_kernels(self, args)) is not None:
            return outputs
        if _calls.waiting and _calls.should_check_cache(args[0].device):
            _select.want_native_calls(args[0].device)
        count = self.count
        # Serialize the options for the cache key. Unlike `==`, marshal and repr distinguish 0.0
        # from -0.0 and 1 from True, and treat NaN as equal to itself.
        try:
            options: object = marshal.dumps(args[count:], 2)
        except ValueError:  # marshal is faster than repr, but supports only built-in types
            options = repr(args[count:])
        key: tuple[Any, ...] = (self, options, torch_private.get_deterministic_algorithms())
        for tensor in args[:count]:
            address = tensor.data_ptr()  # a storage that was freed has the address 0
            freed = address == tensor.storage_offset() * tensor.itemsize
            aligned = None if freed else address % ALIGNMENT == 0
            key += (tensor.shape, tensor.stride(), tensor.dtype, tensor.device, aligned)
        run = _plans.get(key)
        if run is None:
            plan = self._plan(args)
            run = plan.program.run if plan.program else _reference_runner(self, plan.outputs)
            if plan.valid_while:
                run = functools.partial(self._run_while, plan.valid_while, run)
            if len(_plans) >= _MAX_PLANS:
                _plans.clear()
            _plans[key] = run
        return run(*args)

    def _run_while(self, is_valid: Callable[[], bool], run: Callable[..., Any], *args: Any) -> Any:
        if is_valid():
            return run(*args)
        # The cached decision on how to run this call has expired, so clear the cache. This also
        # clears the C++ extension's cache, which still says that this call must run in Python.
        _select.forget_plans()
        return self._run(*args)

    # Methods that decide how to run a call, and prepare its allocations and kernel launches.

    def record(self, args: Sequence[Any], tracked: bool) -> Record | None:
        """Return a dict that tells the C++ extension how to run a call.

        If `tracked` is true, the dict also describes the backward pass. If Python must run the
        call, return None.
        """
        with torch.no_grad():
            # Detach the inputs, so that each has its own id() even if one tensor was passed twice.
            # The ids are used below to identify the tensors that `keep` returns.
            inputs = [tensor.detach() for tensor in args[: self.count]]
            args = (*inputs, *args[self.count :])
            outputs, program, native, _ = self._plan(args)
        record = program.record() if program and native else None
        tracked &= outputs[0].is_floating_point() or outputs[0].is_complex()
        if record is None or not tracked:
            return record and record | {"node": "", "kept": [], "rule": None}
        kept, saved_options = self.keep(outputs[0] if len(outputs) == 1 else tuple(outputs), *args)
        positions = {id(tensor): i for i, tensor in enumerate((*inputs, *outputs))}
        return record | {
            "node": f"Stn{type(self).__name__}Backward",
            "kept": [positions[id(tensor)] for tensor in kept],
            "rule": lambda grad, needed, kept: tuple(
                self.backward(grad, needed, kept, saved_options)
            ),
        }

    def _plan(self, args: Sequence[Any]) -> _Plan:
        inputs, outputs = args[: self.count], self.empty_outputs(args)
        for name, tensor in zip(self.tensors, inputs, strict=True):
            if tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0:
                refuse(name, "have memory allocated", "a tensor whose storage was freed")
        device = outputs[0].device
        backend = _select.choose(device.type).native
        is_empty = any(t.numel() == 0 for t in (*inputs, *outputs))
        if backend is None or not backend.has(self.kernel) or is_empty:
            return _Plan(outputs)
        try:
            program, launches = self.program(args, outputs, backend)
            permission = launches and first_use.check_before_launch(self, args, outputs, launches)
        except Unavailable as error:
            _select.fall_back(device.type, error)
            return _Plan(outputs)
        if permission is first_use.Permission.REFUSED:
            return _Plan(outputs)
        if launches and permission is first_use.Permission.AFTER_CAPTURE:
            return _Plan(outputs, valid_while=launches.gpu.is_capturing)
        return _Plan(outputs, program, _calls.choose(device, backend).name == "native")

    def empty_outputs(self, args: Sequence[Any]) -> list[Tensor]:
        """Validate the arguments, and return a list of uninitialized output tensors."""
        outputs = self._fake(*args)
        return [outputs] if isinstance(outputs, Tensor) else list(outputs)

    def program(
        self, args: Sequence[Any], outputs: Sequence[Tensor], backend: Backend
    ) -> tuple[Program, Launches | None]:
        """Return the allocations and kernel launches of a call, as a `Program`.

        On a GPU, the second result says which compiled kernels the program uses. The arguments must
        be valid, and no tensor may be empty.
        """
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
    """An operator that only backward passes call.

    Its own derivatives are computed by differentiating its reference implementation.
    """

    def tracked(self, *args: Any) -> Any:
        return self._checked_reference(*args)


def _reference_runner(op: Operator, examples: Sequence[Tensor]) -> Callable[..., Any]:
    """Return a function that runs the operator's reference implementation.

    The function's outputs have the same shapes, strides and dtypes as `examples`.
    """
    layouts = [(t.shape, t.stride(), t.dtype) for t in examples]
    device, single = examples[0].device, len(examples) == 1

    def run(*args: Any) -> Any:
        outputs = [torch.empty_strided(s, t, dtype=dtype, device=device) for s, t, dtype in layouts]
        if outputs[0].numel() > 0:
            with torch.autocast(device.type, enabled=False):
                results = op.reference(*args)
            for output, result in zip(outputs, [results] if single else results, strict=True):
                output.copy_(result)
        return outputs[0] if single else tuple(outputs)

    return run
