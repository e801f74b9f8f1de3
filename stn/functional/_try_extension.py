"""Tries a build of the native call path before it is trusted. It takes the file to try."""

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
    turned = f.pad(f.warp(image, theta), (1, 2), "reflect").transpose(2, 3)
    output, indices = f.max_pool2d(turned, 2, return_indices=True)
    first = torch.autograd.grad(output.square().sum(), (image, theta), create_graph=True)
    second = torch.autograd.grad(first[1].sum(), (image, theta))
    return [tensor.tolist() for tensor in (output, indices, *first, *second)]


def _main(path: Path) -> None:
    with _calls.using(None):
        expected = _results()
    module = _build.open_file(path)
    with _calls.using(module):
        if any(_results() != expected for _ in ("watched", "replayed")):
            sys.exit("its results differ from Python's")
        if _select.choose("cpu").native is not None and 0 in module.known():
            sys.exit("it left every call to Python")


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
