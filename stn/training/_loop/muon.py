"""An optimizer that uses Muon for the weights of hidden layers, and AdamW for other parameters.

Muon is described by Jordan et al. (2024). torch's own Muon is not used, because it accepts only 2D
weights and so can't train convolutions. It would also need a second optimizer for the remaining
parameters.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

# The coefficients of x, x^3 and x^5 in an odd polynomial. Applying it repeatedly moves every
# singular value in (0, 1] to roughly 1.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.775, 2.0315
_ITERATIONS = 4
# A weight matrix with fewer rows or columns than this is assumed to belong to a first or last
# layer. Such layers train better with AdamW than with Muon.
_MIN_HIDDEN_SIDE = 24


class Muon(torch.optim.AdamW):
    """An optimizer that uses Muon for the weights of hidden layers, and AdamW for other parameters.

    Muon treats the momentum of a weight tensor as a matrix, and orthogonalizes it, which makes all
    its singular values about equal. The result is scaled to the typical size of an AdamW update,
    and replaces that update.
    """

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
        # Tell GradScaler that `step` does not handle scaled gradients. GradScaler then unscales
        # them itself, and skips any step whose gradients are not finite.
        self._step_supports_amp_scaling = False

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        hidden_grads = []
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None and _is_hidden(weight):
                    self._muon_step(weight, weight.grad, group)
                    hidden_grads.append((weight, weight.grad))
                    weight.grad = None  # hide the gradient, so that AdamW's step skips this weight
        super().step()
        for weight, grad in hidden_grads:
            weight.grad = grad
        return loss

    @torch.no_grad()
    def _muon_step(self, weight: Tensor, grad: Tensor, group: dict[str, Any]) -> None:
        state = self.state[weight]
        if not state:
            # Include `step`, although Muon does not use it, because AdamW's `load_state_dict`
            # expects it in every parameter's state.
            state.update(step=torch.zeros(()), average=torch.zeros_like(weight))
        nesterov = grad.lerp(state["average"].lerp_(grad, 1 - self.momentum), self.momentum)
        direction = orthogonalize(nesterov.flatten(1))
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        size = 0.2 * math.sqrt(max(direction.shape))
        # Multiply instead of passing `alpha=`, because the learning rate may be a tensor.
        weight.sub_(direction.reshape(weight.shape) * (group["lr"] * size))


def _is_hidden(weight: Tensor) -> bool:
    return weight.ndim > 1 and min(len(weight), weight[0].numel()) >= _MIN_HIDDEN_SIDE


def orthogonalize(matrix: Tensor) -> Tensor:
    """Approximate U V^T by Newton-Schulz iteration, where U S V^T is the SVD of `matrix`."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    x = matrix / matrix.norm().clamp(min=1e-12)
    # In the usual form of the method, each iteration multiplies x by `factor`, a polynomial of the
    # Gram matrix x x^T. Here, the loop updates only the Gram matrix and `total`, the product of all
    # the factors. Then x is multiplied by `total` once, at the end. This is cheaper, because these
    # square matrices have no more elements than x.
    gram, total = x @ x.T, None
    for iteration in range(_ITERATIONS):
        factor = torch.addmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
        factor.diagonal().add_(_LINEAR)
        total = factor if total is None else factor @ total
        if iteration < _ITERATIONS - 1:
            gram = factor @ gram @ factor
    return total @ x
