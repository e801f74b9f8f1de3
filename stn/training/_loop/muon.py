"""Muon (Jordan et al. 2024) for the hidden weights and AdamW for the rest, as one optimizer.

torch's own Muon takes matrices only, so no convolutions, and would need a second optimizer.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

# A quintic whose iteration takes every singular value in (0, 1] to roughly 1.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.775, 2.0315
_ITERATIONS = 4
_THINNEST = 24  # below this a matrix is a first or last layer, which AdamW suits better


class Muon(torch.optim.AdamW):
    """Steps along the momentum with its singular values evened out, scaled to AdamW's size."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        betas: tuple[float, float] = (0.9, 0.99),
        momentum: float = 0.9,
        fused: bool | None = None,
    ) -> None:
        if not 0 <= momentum < 1:
            raise ValueError(f"momentum must be in [0, 1), got {momentum}")
        super().__init__(params, lr, betas, fused=fused)
        self.momentum = momentum
        self._step_supports_amp_scaling = False  # the scaler must unscale, and skip bad steps

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        taken = []
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None and _is_hidden(weight):
                    self._move(weight, weight.grad, group)
                    taken.append((weight, weight.grad))
                    weight.grad = None  # so that AdamW passes over it
        super().step()
        for weight, grad in taken:
            weight.grad = grad
        return loss

    @torch.no_grad()
    def _move(self, weight: Tensor, grad: Tensor, group: dict[str, Any]) -> None:
        state = self.state[weight]
        if not state:
            # AdamW expects a step count in every state that it loads.
            state.update(step=torch.zeros(()), average=torch.zeros_like(weight))
        ahead = grad.lerp(state["average"].lerp_(grad, 1 - self.momentum), self.momentum)
        direction = orthogonalize(ahead.flatten(1))
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        size = 0.2 * math.sqrt(max(direction.shape))
        weight.sub_(direction.reshape(weight.shape) * (group["lr"] * size))  # lr may be a tensor


def _is_hidden(weight: Tensor) -> bool:
    return weight.ndim > 1 and min(len(weight), weight[0].numel()) >= _THINNEST


def orthogonalize(matrix: Tensor) -> Tensor:
    """About U V^T for `matrix` = U S V^T, by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    x = matrix / matrix.norm().clamp(min=1e-12)
    # Each iteration multiplies x by a polynomial of x x^T, so only the small square is iterated.
    gram, total = x @ x.T, None
    for iteration in range(_ITERATIONS):
        factor = torch.addmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
        factor.diagonal().add_(_LINEAR)
        total = factor if total is None else factor @ total
        if iteration < _ITERATIONS - 1:
            gram = factor @ gram @ factor
    return total @ x
