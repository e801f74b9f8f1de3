"""What a model spends on a sample, and how well its windows fit the object."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from stn.data.distortions import Distortion, _canvases
from stn.data.preprocessing import to_unit
from stn.geometry.coordinates import lattice
from stn.training import DataModule
from stn.training.watch._probe import observe

_BATCHES = 8


def multiply_adds(model: nn.Module, shape: list[int]) -> int:
    """Those of convolutions and matrix products, for one sample."""
    # The counter misses the work of a fused LSTM.
    unfused = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
    with unfused, FlopCounterMode(display=False) as counter, torch.no_grad():
        model.eval()(torch.zeros(1, *shape))
    return counter.get_total_flops() // 2


def fit_of_windows(model: nn.Module, data: DataModule) -> dict[str, float]:
    """Means over validation samples: each window's overlap with the box round its object's ink
    (intersection over union), and the share of that ink inside the window."""
    if data.data.distortion is None or data.data.distortion.task == "registration":
        return {}
    overlaps, shares = [], []
    for inputs, objects in _with_objects(data):
        # Of a chain only the last step counts, and otherwise there is a glimpse for each object.
        for step, ink in zip(observe(model, inputs)[-len(objects) :], objects, strict=False):
            pixels = lattice(tuple(ink.shape[1:]), False).float()[None]
            window = (step.mapping.to_output(pixels).abs() <= 1).all(-1)
            box, seen = _box(ink > 0.1), ink.flatten(1).amax(1) > 0.1
            both, either = (window & box).flatten(1).sum(1), (window | box).flatten(1).sum(1)
            overlaps.append((both / either)[seen])
            shares.append(((ink * window).flatten(1).sum(1) / ink.flatten(1).sum(1))[seen])
    if not overlaps:
        return {}
    means = (round(float(torch.cat(each).mean()), 3) for each in (overlaps, shares))
    return dict(zip(("window_overlap", "window_ink"), means, strict=True))


def _box(mask: Tensor) -> Tensor:
    box = torch.ones_like(mask)
    for axis in range(1, mask.dim()):
        others = [other for other in range(1, mask.dim()) if other != axis]
        line = mask.any(others, keepdim=True).int()
        box &= (line.cumsum(axis) > 0) & (line.flip(axis).cumsum(axis).flip(axis) > 0)
    return box


def _with_objects(data: DataModule) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """Inputs, and each of their objects alone, from the same random draws."""
    distortion = data.data.distortion
    assert distortion is not None
    for batch in data._read("val", data.data.fixed_plans("val")[:_BATCHES]):
        images, count = to_unit(batch.images), distortion.sources
        places = (torch.arange(len(images)) % count).view(-1, 1, 1, 1)
        common: dict[str, Any] = {
            "distortion": distortion,
            "labels": batch.labels,
            "seed": batch.seed,
        }
        # A line of text is one object.
        parts = [images * (places == i) for i in range(count)]
        empty = _without_clutter(images * 0, common)
        objects = [
            _without_clutter(part, common) - empty
            for part in ([images] if distortion.task == "text" else parts)
        ]
        yield _made(images, **common), [ink.amax(1) for ink in objects]


def _made(images: Tensor, distortion: Distortion, labels: Tensor, seed: int) -> Tensor:
    return distortion(images, labels, torch.Generator().manual_seed(seed))[0]


def _without_clutter(images: Tensor, common: Mapping[str, Any]) -> Tensor:
    clutter = _canvases._Clutter._clutter
    with mock.patch.object(_canvases._Clutter, "_clutter", lambda *given: clutter(*given) * 0):
        return _made(images, **common)
