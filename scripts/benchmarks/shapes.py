"""Seeded random shapes, so that the benchmarks also run on shapes that no kernel was tuned on."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass

from benchmarks.cases import Shape


def log_uniform(rng: random.Random, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


@dataclass(frozen=True)
class Family:
    """A kind of input, given by the ranges of its sides and of its number of channels."""

    name: str
    ndim: int
    sides: tuple[int, int]
    channels: tuple[tuple[int, int], ...]  # The shapes take turns among these ranges.

    def draw(self, count: int, seed: int) -> list[tuple[Shape, Shape | None]]:
        """Return (input shape, output size) pairs, for inputs of 0.2 to 4 million elements.

        A quarter of the pairs have their own output size. The others have None, which means the
        input's size.
        """
        rng, (low, high), pairs = random.Random(f"{self.name} {seed}"), self.sides, []
        for index in range(count):
            channels = round(log_uniform(rng, *self.channels[index % len(self.channels)]))
            side = log_uniform(rng, low, high)
            sides = (round(side * log_uniform(rng, 0.8, 1.25)) for _ in range(self.ndim))
            size = tuple(min(max(n, low), high) for n in sides)
            batch = max(round(log_uniform(rng, 2e5, 4e6) / channels / math.prod(size)), 1)
            scale = log_uniform(rng, 0.4, 2)
            output = tuple(round(n * scale) for n in size) if index % 8 in (2, 7) else None
            pairs.append(((batch, channels, *size), output))
        return pairs


IMAGES = Family("images", 2, (24, 700), ((1, 1), (3, 3)))
MAPS = Family("maps", 2, (7, 28), ((100, 500),))
VOLUMES = Family("volumes", 3, (24, 110), ((1, 1), (3, 3)))
VOLUME_MAPS = Family("3D maps", 3, (12, 32), ((8, 32),))
