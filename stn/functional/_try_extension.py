"""The self-test that a new build of the C++ extension must pass before it is cached.

Run this module as a script, with the path of the compiled extension as its argument.
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import torch

from stn import functional as f
from stn.backends import _calls, _select
from stn.backends._calls import _build


def _results() -> list[Any]:
    generator = torch.Generator().manual_seed(0)
    image = torch.rand(2, 3, 9, 8, generator=generator, requires_grad=True)
    theta = torch.rand(2, 2, 3, generator=generator, requires_grad=True)
    transposed = f.pad(f.warp(image, theta), (1, 2), "reflect").transpose(2, 3)
    output, indices = f.max_pool2d(transposed, 2, return_indices=True)
    first = torch.autograd.grad(output.square().sum(), (image, theta), create_graph=True)
    second = torch.autograd.grad(first[1].sum(), (image, theta))
    return [tensor.tolist() for tensor in (output, indices, *first, *second)]


def _main(path: Path) -> None:
    with _calls.using(None):
        expected = _results()
    module = _build.open_file(path)
    with _calls.using(module):
        # Run the same calls twice to test both modes of the extension. It records each call the
        # first time, and replays that recording the second time.
        if any(_results() != expected for _ in ("watched", "replayed")):
            sys.exit("the extension's results differ from those of the Python call path")
        if _select.choose("cpu").native is not None and 0 in module.known():
            sys.exit("the extension handled no calls itself and passed them all to Python")


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
