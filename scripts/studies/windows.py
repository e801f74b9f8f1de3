"""Count a model's multiply-add operations, and measure how well it locates objects in images."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from stn.data.distortions import Distortion, _canvases
from stn.data.preprocessing import to_unit
from stn.geometry.coordinates import pixel_centers
from stn.training import DataModule
from stn.training.watch._probe import observe

_BATCHES = 8


def multiply_adds(model: nn.Module, shape: list[int]) -> int:
    """Count the multiply-adds in the model's convolutions and matrix products for one sample."""
    # Disable MKL-DNN, because the FLOP counter doesn't count the operations of its fused LSTM.
    unfused = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
    with unfused, FlopCounterMode(display=False) as counter, torch.no_grad():
        model.eval()(torch.zeros(1, *shape))
    return counter.get_total_flops() // 2


def window_metrics(model: nn.Module, data: DataModule) -> dict[str, float]:
    """Measure how well the regions that the model samples (its windows) cover the objects.

    Both results are means over validation samples. `window_overlap` is the intersection over union
    of a window and its object's bounding box. `window_ink` is the fraction of the object's total
    pixel intensity that lies inside the window.
    """
    if data.data.distortion is None or data.data.distortion.task == "registration":
        return {}
    overlaps, fractions = [], []
    for inputs, objects in _inputs_and_objects(data):
        # If each input has N objects, use the last N mappings that the model predicted. Some models
        # predict one mapping per object. Others refine a single mapping in several steps, and then
        # only the last step matters.
        for step, ink in zip(observe(model, inputs)[-len(objects) :], objects, strict=False):
            pixels = pixel_centers(tuple(ink.shape[1:]), False).float()[None]
            window = (step.mapping.to_output(pixels).abs() <= 1).all(-1)
            box, visible = _bounding_box(ink > 0.1), ink.flatten(1).amax(1) > 0.1
            intersection, union = (window & box).flatten(1).sum(1), (window | box).flatten(1).sum(1)
            overlaps.append((intersection / union)[visible])
            fractions.append(((ink * window).flatten(1).sum(1) / ink.flatten(1).sum(1))[visible])
    if not overlaps:
        return {}
    means = (round(float(torch.cat(each).mean()), 3) for each in (overlaps, fractions))
    return dict(zip(("window_overlap", "window_ink"), means, strict=True))


def _bounding_box(mask: Tensor) -> Tensor:
    box = torch.ones_like(mask)
    for axis in range(1, mask.dim()):
        others = [other for other in range(1, mask.dim()) if other != axis]
        line = mask.any(others, keepdim=True).int()
        box &= (line.cumsum(axis) > 0) & (line.flip(axis).cumsum(axis).flip(axis) > 0)
    return box


def _inputs_and_objects(data: DataModule) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """Yield batches of distorted validation inputs, each with a list of single-object images.

    Each of those images shows one object of the input on its own. It is distorted with the same
    random seed as the input, so the object is in the same position.
    """
    distortion = data.data.distortion
    assert distortion is not None
    for batch in data._read("val", data.data.fixed_plans("val")[:_BATCHES]):
        images, count = to_unit(batch.images), distortion.sources
        source_index = (torch.arange(len(images)) % count).view(-1, 1, 1, 1)
        common: dict[str, Any] = {
            "distortion": distortion,
            "labels": batch.labels,
            "seed": batch.seed,
        }
        # The distortion combines `count` images into one input. To isolate each of those images,
        # make a batch in which the others are black. For the text task, the images are not
        # isolated, because the whole line of text counts as one object.
        parts = [images * (source_index == i) for i in range(count)]
        empty = _without_clutter(images * 0, common)
        objects = [
            _without_clutter(part, common) - empty
            for part in ([images] if distortion.task == "text" else parts)
        ]
        yield _distort(images, **common), [ink.amax(1) for ink in objects]


def _distort(images: Tensor, distortion: Distortion, labels: Tensor, seed: int) -> Tensor:
    return distortion(images, labels, torch.Generator().manual_seed(seed))[0]


def _without_clutter(images: Tensor, common: Mapping[str, Any]) -> Tensor:
    clutter = _canvases._Clutter._clutter
    with mock.patch.object(_canvases._Clutter, "_clutter", lambda *given: clutter(*given) * 0):
        return _distort(images, **common)
