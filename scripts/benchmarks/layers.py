"""Time the spline and flow transforms against their usual implementations in plain torch.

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

# A function from (images, parameters) to warped images. The benchmark has no localizer network,
# because a localizer would take the same time in both implementations.
Warp = Callable[[Tensor, Tensor], Tensor]


def _identity_grid(size: int) -> Tensor:
    return F.affine_grid(torch.eye(2, 3)[None], [1, 1, size, size], align_corners=False)


def _ours(transform: geometry.Transform) -> Warp:
    return lambda images, parameters: transform(parameters).sample(images)


def tps_warps(size: int, control: int = 4) -> tuple[Warp, Warp, tuple[int, ...]]:
    """Return our thin-plate spline warp, a plain torch version, and the shape of the parameters.

    The torch version precomputes its basis functions, so that they are not timed.
    """
    transform = geometry.ThinPlateSpline(control=control)
    centers = transform.control_points

    def features(points: Tensor) -> Tensor:
        squared = torch.cdist(points.double(), centers.double()).square()
        return torch.cat([torch.xlogy(squared, squared), F.pad(points, (0, 1), value=1.0)], dim=1)

    rows = features(centers)
    inverse = torch.cat([rows, F.pad(rows[:, -3:].T, (0, 3))]).inverse()[:, :-3].float()
    basis = features(_identity_grid(size).view(-1, 2)).float()

    def baseline(images: Tensor, parameters: Tensor) -> Tensor:
        weights = inverse @ (centers + parameters.unflatten(1, (-1, 2)))
        grid = (basis @ weights).view(-1, size, size, 2)
        return F.grid_sample(images, grid, align_corners=False)

    return _ours(transform), baseline, (centers.numel(),)


def bspline_warps(size: int, cell: int = 32) -> tuple[Warp, Warp, tuple[int, ...]]:
    """Return our B-spline warp, a plain torch version, and the shape of the parameters.

    The torch version uses the usual two transposed convolutions, with a knot every `cell` pixels.
    """
    control, base = size // cell + 3, _identity_grid(size)
    distance = ((torch.arange(4 * cell) + 0.5) / cell - 2).abs()
    kernel = ((2 - distance) ** 3 - 4 * (1 - distance).relu() ** 3).expand(2, 1, 1, -1) / 6

    def baseline(images: Tensor, parameters: Tensor) -> Tensor:
        field = F.conv_transpose2d(parameters, kernel, None, (1, cell), (0, 3 * cell), groups=2)
        field = F.conv_transpose2d(field, kernel.mT, None, (cell, 1), (3 * cell, 0), groups=2)
        return F.grid_sample(images, base + field.movedim(1, -1), align_corners=False)

    return _ours(geometry.BSpline(control=control)), baseline, (2, control, control)


def flow_warps(size: int, steps: int = 6) -> tuple[Warp, Warp, tuple[int, ...]]:
    """Return our diffeomorphic warp, a plain torch version, and the shape of the parameters.

    Both versions integrate a velocity field at half the image resolution, as VoxelMorph does.
    """
    half, base = _identity_grid(size // 2), _identity_grid(size)

    def baseline(images: Tensor, parameters: Tensor) -> Tensor:
        flow = F.interpolate(parameters, size // 2, mode="bilinear") / 2**steps
        for _ in range(steps):
            grid = half + flow.movedim(1, -1)
            flow = flow + F.grid_sample(flow, grid, padding_mode="border", align_corners=False)
        flow = F.interpolate(flow, size, mode="bilinear")
        return F.grid_sample(images, base + flow.movedim(1, -1), align_corners=False)

    return _ours(geometry.Diffeomorphic(steps=steps, resolution=size // 2)), baseline, (2, 8, 8)


WARPS: dict[str, Callable[[int], tuple[Warp, Warp, tuple[int, ...]]]] = {
    "tps": tps_warps,
    "bspline": bspline_warps,
    "diffeomorphic": flow_warps,
}


def _run(warp: Warp, images: Tensor, parameters: Tensor, backward: bool) -> None:
    with torch.set_grad_enabled(backward):
        output = warp(images, parameters)
    if backward:
        torch.autograd.grad(output, parameters, images)


def _medians(calls: list[Callable[[], None]], rounds: int) -> list[float]:
    """Return each call's median time in seconds.

    The calls take turns, so that other load on the machine affects all of them equally.
    """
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
    parser.add_argument("--only", choices=WARPS)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    print(f"backend {stn.backend()}, {torch.get_num_threads()} threads, float32")
    print("| Transform | Images | Forward, ms | Speed-up | With backward, ms | Speed-up |")
    print("|---|---|---|---|---|---|")
    for name in [arguments.only] if arguments.only else WARPS:
        ours, baseline, shape = WARPS[name](256)
        for count, channels in ((1, 3), (8, 1), (32, 3)):
            images = torch.rand(count, channels, 256, 256)
            parameters = (0.05 * torch.randn(count, *shape)).requires_grad_()
            # Neighboring pixels of the random images differ by up to 1, so this tolerance allows a
            # coordinate error of 0.01 pixels.
            torch.testing.assert_close(
                ours(images, parameters), baseline(images, parameters), atol=0.01, rtol=0
            )
            cells = [f"`{name}`", str(list(images.shape))]
            for backward in (False, True):
                calls: list[Callable[[], None]] = [
                    functools.partial(_run, warp, images, parameters, backward)
                    for warp in (ours, baseline)
                ]
                our_time, baseline_time = _medians(calls, arguments.rounds)
                cells += [f"{1e3 * our_time:.2f}", f"{baseline_time / our_time:.1f}x"]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
