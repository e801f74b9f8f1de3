"""The operators that compute small functions of affine matrices, such as their composition.

Each of these formulas runs as one kernel instead of dozens of torch calls.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, final

import torch
from torch import Tensor

from stn.backends._params import DTYPES, Formula, FormulaParams
from stn.backends.reference.formulas import SIGNATURES
from stn.functional._arguments import refuse, require_choice, require_dtype, require_shape
from stn.functional._ops import derivatives
from stn.functional._ops.operator import Copies, Gradients, Operator
from stn.functional._ops.replay import replayed

_OPTIONS = "str formula, int ndim, float[] constants"


@replayed
def evaluate(
    formula: str, ndim: int, a: Tensor, b: Tensor | None = None, constants: Sequence[float] = ()
) -> Tensor:
    """Evaluate the named formula from ``stn/backends/reference/formulas.py`` for each sample.

    The tensors must be float32 or float64. A batch size of 1 is broadcast.
    """
    # Under torch.compile or export, a constant may be computed from a symbolic size. The kernel
    # needs plain numbers, so use the reference implementation in that case.
    if not all(type(constant) in (int, float) for constant in constants):
        return SIGNATURES[ndim][formula].function(a, a if b is None else b, ndim, constants)
    return formula_op(a, a if b is None else b, formula, ndim, list(map(float, constants)))


def _batch(a: Tensor, b: Tensor) -> int:
    return b.shape[0] if a.shape[0] == 1 else a.shape[0]


def _check(a: Tensor, b: Tensor, formula: str, ndim: int, constants: Sequence[float]) -> None:
    if ndim not in SIGNATURES:
        refuse("ndim", "be 2 or 3", ndim)
    require_choice("formula", formula, SIGNATURES[ndim])
    signature = SIGNATURES[ndim][formula]
    require_dtype("a", a, (torch.float32, torch.float64))
    require_dtype("b", b, (a.dtype,))
    require_shape("a", a, (*a.shape[:1], *signature.a))
    require_shape("b", b, a.shape if signature.b is None else (*b.shape[:1], *signature.b))
    if b.shape[0] != 1 and b.shape[0] != _batch(a, b):
        refuse("b", f"have a batch size of {a.shape[0]} or 1", b.shape[0])
    if len(constants) != signature.constants:
        refuse("constants", f"be {signature.constants} numbers", constants)
    if formula != "footprint" and not all(length > 0 for length in constants[:ndim]):
        refuse("constants", "start with the lengths of the axes, all above 0", constants)


def _copies(**tensors: Tensor) -> Copies:
    return {
        name: torch.contiguous_format for name, t in tensors.items() if not t[:1].is_contiguous()
    }


def _describe(
    a: Tensor, b: Tensor, formula: str, ndim: int, constants: Sequence[float]
) -> FormulaParams:
    return FormulaParams(
        formula=Formula[formula.upper()],
        ndim=ndim,
        dtype=DTYPES[a.dtype],
        batch=_batch(a, b),
        count=tuple(math.prod(t.shape[1:]) for t in (a, b)),
        batch_stride=tuple(t.stride(0) if len(t) > 1 else 0 for t in (a, b)),
        outputs=math.prod(SIGNATURES[ndim][formula].output),
        constants=tuple(constants),
    )


@final
class Evaluate(Operator):
    name = kernel = "formula"
    schema = f"(Tensor a, Tensor b, {_OPTIONS}) -> Tensor"
    tensors = ("a", "b")

    def check(self, *args: Any) -> None:
        _check(*args)

    def allocate(self, a: Tensor, b: Tensor, formula: str, ndim: int, _: Any) -> Tensor:
        return a.new_empty((_batch(a, b), *SIGNATURES[ndim][formula].output))

    def rearrange(self, output: Tensor, a: Tensor, b: Tensor, *_: Any) -> Copies:
        return _copies(a=a, b=b)

    def describe(self, output: Tensor, *args: Any) -> FormulaParams:
        return _describe(*args)

    def reference(self, a: Tensor, b: Tensor, formula: str, ndim: int, constants: Any) -> Tensor:
        return SIGNATURES[ndim][formula].function(a, b, ndim, constants)

    def backward(
        self, grad: Tensor, needed: Any, kept: Any, saved_options: Any
    ) -> Sequence[Tensor | None]:
        (formula, ndim, _), (needs_a, needs_b, *_) = saved_options, needed
        wanted = needs_a, needs_b and SIGNATURES[ndim][formula].b is not None
        return derivatives.sum_broadcast_gradients(
            formula_grad_op(grad, *kept, *saved_options), kept, wanted
        )


@final
class EvaluateGrad(Gradients):
    """The gradients of a formula with respect to `a` and `b`, both with the output's batch size."""

    name = kernel = "formula_grad"
    schema = f"(Tensor grad, Tensor a, Tensor b, {_OPTIONS}) -> (Tensor, Tensor)"
    tensors = ("grad", "a", "b")

    def check(
        self, grad: Tensor, a: Tensor, b: Tensor, formula: str, ndim: int, constants: Any
    ) -> None:
        _check(a, b, formula, ndim, constants)
        require_dtype("grad", grad, (a.dtype,))
        require_shape("grad", grad, (_batch(a, b), *SIGNATURES[ndim][formula].output))

    def allocate(self, grad: Tensor, a: Tensor, b: Tensor, *_: Any) -> tuple[Tensor, ...]:
        return tuple(t.new_empty((grad.shape[0], *t.shape[1:])) for t in (a, b))

    def rearrange(self, output: Tensor, grad: Tensor, a: Tensor, b: Tensor, *_: Any) -> Copies:
        return _copies(a=a, b=b) | (
            {} if grad.is_contiguous() else {"grad": torch.contiguous_format}
        )

    def describe(self, output: Tensor, grad: Tensor, *args: Any) -> FormulaParams:
        return _describe(*args)

    def reference(self, grad: Tensor, a: Tensor, b: Tensor, *options: Any) -> tuple[Tensor, ...]:
        expanded = [t.expand(grad.shape[0], *t.shape[1:]) for t in (a, b)]
        return derivatives.input_gradients(
            lambda *inputs: formula_op.reference(*inputs, *options), expanded, grad
        )


formula_op = Evaluate()
formula_grad_op = EvaluateGrad()
