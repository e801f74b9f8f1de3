"""Compare our samplers with those of OpenCV, Intel IPP and OpenVINO.

All three are optional: `pip install opencv-python-headless ipp openvino`.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.metadata
import itertools
import math
import random
import re
import statistics
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import stn.functional as SF
from benchmarks import cases, shapes
from benchmarks.report import format_ratio, table
from benchmarks.timing import Mismatch, time_alternately

_CPU = torch.device("cpu")
Sampler = Callable[[], Any]  # Returns a new image of shape [H, W, C], as a tensor or an array.


class _Pair(ctypes.Structure):
    """IPP's IppiSize and IppiPoint."""

    _fields_ = (("x", ctypes.c_int), ("y", ctypes.c_int))


@functools.cache
def _ipp_library() -> ctypes.CDLL:
    files = {file.name: file for file in importlib.metadata.files("ipp") or ()}
    # IPP's dispatcher looks for file names that its wheel lacks, so load the build for this
    # processor directly. The library that the build depends on is not on the search path either.
    build = {"AVX512": "k0", "AVX2": "l9"}.get(torch.backends.cpu.get_cpu_capability(), "y8")

    def load(part: str) -> ctypes.CDLL:
        name = next(name for name in files if name.startswith(f"libipp{part}.so"))
        return ctypes.CDLL(str(files[name].locate()))

    load("core").ippInit()
    return load(f"i{build}")


def _call_ipp(name: str, *arguments: object) -> None:
    if (status := getattr(_ipp_library(), f"ippiWarp{name}")(*arguments)) < 0:
        raise RuntimeError(f"IPP's ippiWarp{name} failed with status {status}")


def _ipp(image: Tensor, matrix: Tensor) -> Sampler:
    """Return IPP's linear affine warp. Preparing its tables and buffer is not timed."""
    height, width, channels = image.shape
    suffix, dtype = ("8u", 1) if image.dtype == torch.uint8 else ("32f", 13)
    linear, backward, constant_border = 2, 1, 6  # These are values of IPP's enums.
    size, step = _Pair(width, height), width * channels * image.itemsize
    common = (size, size, dtype, (ctypes.c_double * 6)(*matrix.flatten().tolist()))
    needed, unused, zeros = ctypes.c_int(), ctypes.c_int(), (ctypes.c_double * channels)()
    results = ctypes.byref(needed), ctypes.byref(unused)
    _call_ipp("AffineGetSize", *common, linear, backward, constant_border, *results)
    spec = ctypes.create_string_buffer(needed.value)
    _call_ipp("AffineLinearInit", *common, backward, channels, constant_border, zeros, 0, spec)
    _call_ipp("GetBufferSize", spec, size, ctypes.byref(needed))
    buffer = ctypes.create_string_buffer(needed.value)

    def run() -> Tensor:
        output = torch.empty_like(image)
        source, target = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (image, output))
        name = f"AffineLinear_{suffix}_C{channels}R"
        _call_ipp(name, source, step, target, step, _Pair(0, 0), size, spec, buffer)
        return output

    return run


def _opencv(image: Tensor, matrix: Tensor) -> Sampler:
    import cv2

    cv2.setNumThreads(torch.get_num_threads())
    return functools.partial(
        cv2.warpPerspective if len(matrix) == 3 else cv2.warpAffine,
        *(image.numpy(), matrix.numpy(), (image.shape[1], image.shape[0])),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
    )


def _photographs(
    peer: Callable[[Tensor, Tensor], Sampler],
    channels: int,
    dtype: torch.dtype,
    projective: bool,
    seed: int,
    rounds: int,
) -> Iterator[float]:
    """Yield the speed-ups of `warp` over `peer`, on single images of 0.2 to 12 megapixels."""
    rng = random.Random(seed)
    for low, high in itertools.pairwise(np.geomspace(2e5, 12e6, 7)):
        pixels, aspect = shapes.log_uniform(rng, low, high), shapes.log_uniform(rng, 0.7, 1.8)
        height, width = round(math.sqrt(pixels / aspect)), round(math.sqrt(pixels * aspect))
        coarse = 255 * torch.rand(1, channels, height // 8, width // 8)
        smooth = F.interpolate(coarse, (height, width), mode="bilinear")
        image = smooth.to(dtype).contiguous(memory_format=torch.channels_last)
        angle, scale = rng.uniform(-math.pi / 4, math.pi / 4), rng.uniform(0.7, 1.2)
        cosine, sine = scale * math.cos(angle), scale * math.sin(angle)
        perspective = [0.15 * projective / width, -0.1 * projective / height, 1]
        about_center = torch.tensor([[cosine, -sine, 0.02 * width], [sine, cosine, 0], perspective])
        units, center = torch.tensor([width / 2, height / 2, 1]).diag(), torch.eye(3)
        center[:2, 2] = torch.tensor([width - 1, height - 1]) / 2
        theta = (units.inverse() @ about_center @ units)[None, : 2 + projective]
        matrix = (center @ about_center @ center.inverse())[: 2 + projective].double()
        ours = functools.partial(SF.warp, image, theta)
        theirs = peer(image[0].permute(1, 2, 0), matrix)
        error = torch.as_tensor(theirs()).view(height, width, -1) - ours()[0].movedim(0, 2).float()
        if not error.abs().mean() < 0.5:
            raise Mismatch("the peer's result differs from ours by 0.5 gray levels or more")
        yield _speed_up(ours, theirs, rounds)


def _openvino(family: shapes.Family, seed: int, rounds: int) -> Iterator[float]:
    """Yield the speed-ups of `grid_sample` over OpenVINO's GridSample, compiled for each shape."""
    # Importing OpenVINO would send usage statistics through this module.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino
    from openvino import opset13

    settings = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,
    }
    for shape, size in family.draw(8, seed):
        image, grid = (t.detach() for t in cases.grid_sample("", shape, size).make())
        inputs = [opset13.parameter(list(t.shape), np.float32) for t in (image, grid)]
        options = {"align_corners": False, "mode": "bilinear", "padding_mode": "zeros"}
        model = openvino.Model([opset13.grid_sample(*inputs, options)], inputs)
        request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
        theirs = functools.partial(
            request.infer, [image.numpy(), grid.numpy()], share_inputs=True, share_outputs=True
        )
        ours = functools.partial(SF.grid_sample, image, grid, align_corners=False)
        if not torch.allclose(torch.as_tensor(theirs()[0]), ours(), atol=1e-3):
            raise Mismatch("OpenVINO's result differs from ours")
        yield _speed_up(ours, theirs, rounds)


def _speed_up(ours: Sampler, theirs: Sampler, rounds: int) -> float:
    calls = {"ours": ours, "theirs": theirs}
    seconds = time_alternately(calls, _CPU, rounds, own_threads=torch.get_num_threads() > 1)
    return seconds["theirs"] / seconds["ours"]


@contextlib.contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _comparisons() -> Iterator[tuple[str, str, Callable[[int, int], Iterator[float]]]]:
    """Yield the peer's name, the title and the measuring function of each row."""
    kinds = {"bytes": torch.uint8, "floats": torch.float32}
    for (kind, dtype), projective in itertools.product(kinds.items(), (False, True)):
        title = f"One RGB image in {kind}{', projective' * projective}"
        yield "OpenCV", title, functools.partial(_photographs, _opencv, 3, dtype, projective)
    for (color, channels), (kind, dtype) in itertools.product(
        (("gray", 1), ("RGB", 3)), kinds.items()
    ):
        title = f"One {color} image in {kind}"
        yield "IPP", title, functools.partial(_photographs, _ipp, channels, dtype, False)
    for title, family in (("images", shapes.IMAGES), ("feature maps", shapes.MAPS)):
        yield "OpenVINO", f"`grid_sample` of {title}", functools.partial(_openvino, family)


def _version(peer: str) -> str | None:
    for name in ("opencv-python-headless", "opencv-python") if peer == "OpenCV" else (peer,):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return ".".join(importlib.metadata.version(name).split(".")[:2])
    return None


def measure(pattern: str, seed: int, rounds: int) -> str:
    """Return a Markdown table with the rows whose titles match `pattern`."""
    rows = [["Forward", "Baseline", "Threads", "Speed-up", "Worst case"]]
    for peer, title, speed_ups in _comparisons():
        if not re.search(pattern, title):
            continue
        if (version := _version(peer)) is None:
            print(f"Skipping '{title}', because {peer} is not installed.", flush=True)
            continue
        threads = 1 if peer == "IPP" else torch.get_num_threads()  # IPP's warp has no threads.
        torch.manual_seed(seed)
        with _threads(threads):
            ratios = list(speed_ups(seed, rounds))
        figures = map(format_ratio, (statistics.geometric_mean(ratios), min(ratios)))
        rows.append([title, f"{peer} {version}", str(threads), *figures])
        print(f"{title}, over {peer}:", *map(format_ratio, ratios), flush=True)
    return table(rows)
