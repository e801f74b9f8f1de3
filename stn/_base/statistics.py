"""The uncertainty of a measured accuracy."""

import math


def wilson_interval(accuracy: float, count: int) -> tuple[float, float]:
    """Return the 95% Wilson confidence interval of an accuracy measured on `count` samples."""
    z = 1.96
    center = (accuracy + z * z / (2 * count)) / (1 + z * z / count)
    spread = z * math.sqrt(accuracy * (1 - accuracy) / count + (z / (2 * count)) ** 2)
    half = spread / (1 + z * z / count)
    return min(max(center - half, 0.0), accuracy), max(min(center + half, 1.0), accuracy)
