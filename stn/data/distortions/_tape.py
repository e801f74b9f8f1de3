"""Random tensors at fixed memory addresses, for a training step captured as a CUDA graph."""

from collections.abc import Callable

import torch
from torch import Tensor

Draw = Callable[[torch.Generator], Tensor]


class Tape(torch.Generator):
    """A random generator that stores the tensors that it draws in one training step.

    In later training steps it returns the same tensor objects again, because a CUDA graph needs
    fixed memory addresses. `refill(seed)` overwrites those tensors with the numbers that an
    ordinary generator would draw if it were given that seed.
    """

    def __init__(self) -> None:
        self._entries: list[tuple[Draw, Tensor]] = []
        self._next = 0

    def take(self, draw: Draw, device: torch.device) -> Tensor:
        if self._next == len(self._entries):
            self._entries.append((draw, draw(self).to(device)))
        self._next += 1
        return self._entries[self._next - 1][1]

    def refill(self, seed: int) -> None:
        self.manual_seed(seed)
        self._next = 0
        for draw, numbers in self._entries:
            numbers.copy_(draw(self), non_blocking=True)
