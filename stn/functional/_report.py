"""The checks that `stn doctor` runs.

They report which backend each device uses, and compare the results of stn's operators with torch's.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from stn import functional
from stn.backends._cuda._backend import CudaBackend
from stn.backends._cuda._verdicts import FAILED, PASSED, Verdicts
from stn.backends._select import call_path, choose

_NVIDIA_DEVICE = Path("/dev/nvidiactl")
_NVIDIA_DRIVER = Path("/sys/module/nvidia/version")


class Check(NamedTuple):
    name: str
    ok: bool
    detail: str


def _warp(f: ModuleType, image: Tensor, theta: Tensor) -> Tensor:
    if f is torch.nn.functional:
        return f.grid_sample(image, f.affine_grid(theta, image.shape, False), align_corners=False)
    return f.warp(image, theta)


def _grid_sample(f: ModuleType, image: Tensor, theta: Tensor) -> Tensor:
    return f.grid_sample(image, f.affine_grid(theta, image.shape, True), "bicubic", "border", True)


_CASES: dict[str, Callable[[ModuleType, Tensor, Tensor], Tensor]] = {
    "warp": _warp,
    "affine_grid, grid_sample": _grid_sample,
    "max_pool2d": lambda f, image, _: f.max_pool2d(image, 3, 2, 1),
    "avg_pool2d": lambda f, image, _: f.avg_pool2d(image, 2),
    "adaptive_avg_pool2d": lambda f, image, _: f.adaptive_avg_pool2d(image, (5, 7)),
    "pad": lambda f, image, _: f.pad(image, (2, 3, 4, 1), "reflect"),
    "flip": lambda f, image, _: getattr(f, "flip", torch.flip)(image, (2, 3)),
}


def report() -> list[Check]:
    """Run the checks on the CPU, and on the GPU if there is one."""
    checks = []
    for device in ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",):
        try:
            call_path(device)
        except (RuntimeError, ValueError) as error:
            checks.append(Check(f"{device} backend", False, str(error)))
            continue
        results = [_compare(name, device) for name in _CASES]
        # Look up the backend after the comparisons, because a kernel that fails to compile during
        # them switches the device to the reference backend.
        for name, choice in (("backend", choose(device)), ("call path", call_path(device))):
            checks.append(Check(f"{device} {name}", True, f"{choice.name}: {choice.reason}"))
        checks += results
        for verdicts in _verdicts(device):
            checks += _first_uses(device, verdicts)
    return checks + _unusable_gpu()


def _unusable_gpu() -> list[Check]:
    """Return a failed check if the NVIDIA driver is loaded, but torch can't use any GPU.

    The usual cause is a driver that is too old for the CUDA version that torch was built with. This
    often happens with the torch that pip installs by default.
    """
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") is not None
    # Check for the device file as well as the driver, because a container without GPU access can
    # still see the host's driver.
    has_gpu = _NVIDIA_DRIVER.exists() and _NVIDIA_DEVICE.exists()
    if torch.cuda.is_available() or is_hidden or not has_gpu:
        return []
    driver = _NVIDIA_DRIVER.read_text(encoding="ascii").strip()
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU only"
    detail = (
        f"NVIDIA's driver {driver} is loaded, but torch (built for {build}) finds no GPU, so "
        "training will use the CPU. Install a torch build for the CUDA version that `nvidia-smi` "
        "shows, or update the driver. CUDA 13 needs driver 580 or newer"
    )
    return [Check("cuda", False, detail)]


def _verdicts(device: str) -> list[Verdicts]:
    """Return the stored results of the CUDA kernel checks for each GPU model in the machine."""
    backend = choose(device).native
    if not isinstance(backend, CudaBackend):
        return []
    models = {torch.cuda.get_device_name(i): i for i in reversed(range(torch.cuda.device_count()))}
    gpus = [backend.gpu_of(torch.device(device, index)) for index in models.values() or [0]]
    return [gpu.verdicts for gpu in gpus if gpu.verdicts]


def _first_uses(device: str, verdicts: Verdicts) -> list[Check]:
    """Return the entries of the `stn doctor` report for the CUDA kernel tests on one GPU model.

    Each compiled kernel is tested before its first use. `verdicts` holds the results, including
    those from other processes that share the kernel cache. The first returned entry counts the
    kernels that passed. Each kernel that failed or could not be tested gets its own entry.
    """
    listed = verdicts.listed()
    kernels = Counter(v.variant.partition("[")[0] for v in listed if v.outcome == PASSED)
    counts = ", ".join(f"{kernel} {count}" for kernel, count in kernels.items())
    summary = (
        f"{kernels.total()} agree with the reference implementation on {verdicts.card} "
        f"({counts or 'none'})"
    )
    checks = [Check(f"{device} variants", True, summary)]
    for variant, outcome, detail in listed:
        if outcome != PASSED:
            status = "disabled for wrong results" if outcome == FAILED else "used without a check"
            checks.append(Check(f"{device} {variant}", outcome != FAILED, f"{status}: {detail}"))
    return checks


def _compare(name: str, device: str) -> Check:
    """Check that stn and torch give the same outputs and gradients for the test case `name`.

    stn runs in float32 on `device`, and torch runs in float64 on the CPU.
    """

    def evaluate(f: ModuleType, where: str, dtype: torch.dtype) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)
        image = torch.rand(2, 3, 19, 22, generator=generator)
        theta = torch.eye(2, 3) + 0.3 * torch.randn(2, 2, 3, generator=generator)
        inputs = [tensor.to(where, dtype).requires_grad_() for tensor in (image, theta)]
        with torch.enable_grad():
            output = _CASES[name](f, *inputs)
            grads = torch.autograd.grad(output.square().sum(), inputs, allow_unused=True)
        return [t.detach().cpu().double() for t in (output, *grads) if t is not None]

    try:
        ours = evaluate(functional, device, torch.float32)
    except RuntimeError as error:
        return Check(f"{device} {name}", False, str(error))
    theirs = evaluate(torch.nn.functional, "cpu", torch.float64)
    errors = [(a - b).abs().max() / b.abs().max() for a, b in zip(ours, theirs, strict=True)]
    worst = torch.stack(errors).max().item()
    return Check(f"{device} {name}", worst < 1e-4, f"differs from torch by {worst:.0e}")
