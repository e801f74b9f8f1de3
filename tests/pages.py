"""Synthetic images of pages with known corners, and a runner for the commands in the manual."""

import re
import shlex

import numpy as np
import torch
from PIL import Image, ImageDraw

from stn.cli import main
from tests.runs import QUIET
from tests.support.paths import REPOSITORY

CORNERS = ("top_left", "top_right", "bottom_right", "bottom_left")


def page(seed, size=(48, 40)):
    """Return an image of `size` (width, height) with a white quadrilateral, and its corners."""
    fractions = np.array([[1, 1], [3, 1], [3, 3], [1, 3]]) / 4
    corners = (
        (fractions + np.random.RandomState(seed).uniform(-0.15, 0.15, (4, 2))) * size
    ).round()
    image = Image.new("L", size)
    ImageDraw.Draw(image).polygon([tuple(corner) for corner in corners], fill=255)
    return image, corners


def dataset(count=80):
    pages, corners = zip(*map(page, range(count)), strict=True)
    images = torch.from_numpy(np.stack(pages))[:, None]
    return torch.utils.data.TensorDataset(images, torch.from_numpy(np.stack(corners)))


def run_walk_through(name, *smaller):
    """Run the first shell block of a manual page, adding `smaller` to each `stn train` command."""
    text = (REPOSITORY / "docs" / name).read_text(encoding="utf-8")
    block = re.search(r"(?s)```sh\n(.*?)```", text)[1].replace("\\\n", "")
    for line in re.findall(r"(?m)^stn (.*)", block):
        extra = [*QUIET, *smaller] if line.startswith("train") else []
        assert main([*shlex.split(line, comments=True), *extra]) == 0, line
