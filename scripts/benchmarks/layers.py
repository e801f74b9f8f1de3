"""Times the spline and flow transforms against the usual way to write them in torch.

Run it on an idle machine: `python scripts/benchmarks/layers.py`.
"""

from __future__ import annotations

import argparse
import functools
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import stn
from stn import geometry

# (images, parameters) to warped images. A localizer would cost both sides the same.
Warp = Callable[[Tensor, Tensor], Tensor]


def _pixels(size: int) -> Tensor:
    return F.affine_grid(torch.eye(2, 3)[None], [1, 1, size, size], align_corners=False)


def _ours(transform: geometry.Transform) -> Warp:
    return lambda images, parameters: transform(parameters).sample(images)


def tps_rivals(size: int, control: int = 4) -> tuple[Warp, Warp, tuple[int, ...]]:
    """Ours, torch's and the parameters' shape. Torch's has its basis computed beforehand."""
    transform = geometry.ThinPlateSpline(control=control)
    centers = transform.control_points

    def features(points: Tensor) -> Tensor:
        squared = torch.cdist(points.double(), centers.double()).square()
        return torch.cat([torch.xlogy(squared, squared), F.pad(points, (0, 1), value=1.0)], dim=1)

    rows = features(centers)
    inverse = torch.cat([rows, F.pad(rows[:, -3:].T, (0, 3))]).inverse()[:, :-3].float()
    basis = features(_pixels(size).view(-1, 2)).float()

    def theirs(images: Tensor, parameters: Tensor) -> Tensor:
        weights = inverse @ (centers + parameters.unflatten(1, (-1, 2)))
        grid = (basis @ weights).view(-1, size, size, 2)
        return F.grid_sample(images, grid, align_corners=False)

    return _ours(transform), theirs, (centers.numel(),)


def bspline_rivals(size: int, cell: int = 32) -> tuple[Warp, Warp, tuple[int, ...]]:
    """Torch's is the usual pair of transposed convolutions, with a knot every `cell` pixels."""
    control, base = size // cell + 3, _pixels(size)
    distance = ((torch.arange(4 * cell) + 0.5) / cell - 2).abs()
    kernel = ((2 - distance) ** 3 - 4 * (1 - distance).relu() ** 3).expand(2, 1, 1, -1) / 6

    def theirs(images: Tensor, parameters: Tensor) -> Tensor:
        field = F.conv_transpose2d(parameters, kernel, None, (1, cell), (0, 3 * cell), groups=2)
        field = F.conv_transpose2d(field, kernel.mT, None, (cell, 1), (3 * cell, 0), groups=2)
        return F.grid_sample(images, base + field.movedim(1, -1), align_corners=False)

    return _ours(geometry.BSpline(control=control)), theirs, (2, control, control)


def flow_rivals(size: int, steps: int = 6) -> tuple[Warp, Warp, tuple[int, ...]]:
    """Both integrate a velocity field at half the image's size, as VoxelMorph does."""
    half, base = _pixels(size // 2), _pixels(size)

    def theirs(images: Tensor, parameters: Tensor) -> Tensor:
        flow = F.interpolate(parameters, size // 2, mode="bilinear") / 2**steps
        for _ in range(steps):
            grid = half + flow.movedim(1, -1)
            flow = flow + F.grid_sample(flow, grid, padding_mode="border", align_corners=False)
        flow = F.interpolate(flow, size, mode="bilinear")
        return F.grid_sample(images, base + flow.movedim(1, -1), align_corners=False)

    return _ours(geometry.Diffeomorphic(steps=steps, resolution=size // 2)), theirs, (2, 8, 8)


RIVALS: dict[str, Callable[[int], tuple[Warp, Warp, tuple[int, ...]]]] = {
    "tps": tps_rivals,
    "bspline": bspline_rivals,
    "diffeomorphic": flow_rivals,
}


def _run(warp: Warp, images: Tensor, parameters: Tensor, backward: bool) -> None:
    with torch.set_grad_enabled(backward):
        output = warp(images, parameters)
    if backward:
        torch.autograd.grad(output, parameters, images)


def _medians(calls: list[Callable[[], None]], rounds: int) -> list[float]:
    """Seconds per call. The rivals take turns, so a busy spell slows them alike."""
    times = torch.zeros(rounds, len(calls))
    for row in times:
        for index, call in enumerate(calls):
            start = time.perf_counter()
            call()
            row[index] = time.perf_counter() - start
    return times.median(0).values.tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only", choices=RIVALS)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    print(f"backend {stn.backend()}, {torch.get_num_threads()} threads, float32")
    print("| Transform | Images | Forward, ms | Speed-up | With backward, ms | Speed-up |")
    print("|---|---|---|---|---|---|")
    for name in [arguments.only] if arguments.only else RIVALS:
        ours, theirs, shape = RIVALS[name](256)
        for count, channels in ((1, 3), (8, 1), (32, 3)):
            images = torch.rand(count, channels, 256, 256)
            parameters = (0.05 * torch.randn(count, *shape)).requires_grad_()
            # Noise changes by up to 1 per pixel, so this allows a hundredth of a pixel.
            torch.testing.assert_close(
                ours(images, parameters), theirs(images, parameters), atol=0.01, rtol=0
            )
            cells = [f"`{name}`", str(list(images.shape))]
            for backward in (False, True):
                calls: list[Callable[[], None]] = [
                    functools.partial(_run, warp, images, parameters, backward)
                    for warp in (ours, theirs)
                ]
                our_time, their_time = _medians(calls, arguments.rounds)
                cells += [f"{1e3 * our_time:.2f}", f"{their_time / our_time:.1f}x"]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
