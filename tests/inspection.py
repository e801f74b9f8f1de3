"""Easy synthetic data sets for visual inspection tasks.

In each data set, one common augmentation destroys the information that determines the label.
"""

import numpy as np
from PIL import Image
from scipy import ndimage

SIDE = 32
ROWS, COLUMNS = np.mgrid[:SIDE, :SIDE] - (SIDE - 1) / 2


def texture(random, grain=1.0):
    values = ndimage.gaussian_filter(random.standard_normal((SIDE, SIDE)), grain, mode="wrap")
    return values / values.std()


def disk(x, y, radius):
    return (radius + 0.5 - np.hypot(COLUMNS - x, ROWS - y)).clip(0, 1)


def spot_left_or_right(label, random):
    x, y = random.uniform(3, 11) * (-1, 1)[label], random.uniform(-10, 10)
    return 0.4 + 0.1 * texture(random) + 0.5 * disk(x, y, 3)


def red_left_of_green(label, random):
    x, y = random.uniform(-5, 5, 2)
    image = 0.2 + 0.05 * random.standard_normal((SIDE, SIDE, 3))
    image[..., label] += 0.6 * disk(x - 5, y, 4)
    image[..., 1 - label] += 0.6 * disk(x + 5, y, 4)
    return image


def part_off_center(label, random):
    angle, distance = random.uniform(0, 2 * np.pi), label * SIDE * random.uniform(0.04, 0.07)
    part = disk(distance * np.cos(angle), distance * np.sin(angle), 8)
    return 0.2 + 0.05 * texture(random) + 0.5 * part


def chip_at_the_edge(label, random):
    chip = disk(random.uniform(-13, 13), 15, 2.5)
    return 0.55 + 0.08 * texture(random) - 0.5 * label * np.rot90(chip, random.integers(4))


def fine_or_coarse_grain(label, random):
    return 0.5 + 0.15 * texture(random, (0.8, 1.1)[label])


SETS = (
    spot_left_or_right,
    red_left_of_green,
    part_off_center,
    chip_at_the_edge,
    fine_or_coarse_grain,
)


def save(values, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((values.clip(0, 1) * 255).round().astype(np.uint8)).save(path)


def write_set(root, draw, per_class=100, seed=0):
    """Write `per_class` training images and as many test images of each of two classes."""
    random = np.random.default_rng(seed)
    for split in ("train", "test"):
        for label in range(2):
            for index in range(per_class):
                save(draw(label, random), root / split / str(label) / f"{index}.png")
    return root
