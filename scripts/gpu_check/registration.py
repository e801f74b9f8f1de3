"""Measure the time to register brain scans, and the GPU memory to register CT-sized volumes.

Both registrations are deformable. The script's arguments are the device and a folder of brain scans
from the OASIS dataset. If the folder is an empty string, only the memory is measured.
"""

import statistics
import sys
import time
from pathlib import Path

import torch
from torch import Tensor

import stn.functional as SF
from gpu_check.journal import NOT_RUN_STATUS
from stn.registration import Scan, read_scan, register

MAX_SECONDS, MAX_GIGABYTES = 0.5, 8
CT_SIZE = (400, 512, 512)


def synthetic_pair(size: tuple[int, ...], device: str) -> tuple[Tensor, Tensor]:
    """Return (fixed, moving): two volumes of smooth noise that differ by a small deformation."""
    generator, identity = torch.Generator().manual_seed(0), torch.eye(3, 4, device=device)[None]

    def smooth_noise(channels: int, side: int) -> Tensor:
        noise = torch.randn(1, channels, side, side, side, generator=generator).to(device)
        return SF.warp(noise, identity, size, padding_mode="border")

    moving = smooth_noise(1, 6) + smooth_noise(1, 24)
    offsets = (smooth_noise(3, 4) * min(size) / 100).movedim(1, -1)
    fixed = SF.grid_sample(moving, offsets, padding_mode="border", coords="offset")
    return fixed[0, 0], moving[0, 0]


def gigabytes_for_ct(device: str) -> float:
    """Return the peak GPU memory in GB for registering two CT-sized volumes, including the inputs.

    If `device` is the CPU, nothing is measured. The function then registers two small volumes to
    check that the script works, and returns 0.
    """
    fixed, moving = synthetic_pair(CT_SIZE if device == "cuda" else (20, 24, 24), device)
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    report = register(fixed, moving).report
    if report is None or report.failure or report.after < report.before:
        sys.exit(f"registration failed to align the synthetic volumes: {report}")
    return torch.cuda.max_memory_allocated() / 1e9 if device == "cuda" else 0.0


def dice(first: Tensor, second: Tensor) -> float:
    """Return the mean Dice coefficient over the foreground labels of the first label map."""
    masks = ((first == label, second == label) for label in first.unique()[1:])
    return statistics.mean(float(2 * (a & b).sum() / (a.sum() + b.sum())) for a, b in masks)


def seconds_for_brains(subjects: list[Path], device: str) -> float:
    """Return the median seconds to register two scans on `device` and warp the moving scan."""

    def read(name: str) -> list[Scan]:
        scans = (read_scan(subject / f"{name}.nii.gz") for subject in subjects)
        return [Scan(scan.values.to(device), scan.affine) for scan in scans]

    fixed, moving = read("aligned_norm")
    fixed_labels, moving_labels = read("aligned_seg35")
    times = []
    for _ in range(6):  # The first run compiles the kernels, so it is not counted.
        start = time.perf_counter()
        alignment = register(fixed, moving)
        alignment.apply(moving).values.sum().item()  # Reading a value waits for the GPU to finish.
        times.append(time.perf_counter() - start)
    seconds = statistics.median(times[1:])
    overlap = dice(fixed_labels.values, alignment.apply(moving_labels, labels=True).values)
    print(f"{subjects[0].name} and {subjects[1].name}: {seconds:.3f} s, Dice {overlap:.3f}")
    return seconds


def main(device: str, folder: str) -> None:
    gigabytes = gigabytes_for_ct(device)
    print(f"Registering a CT of {'x'.join(map(str, CT_SIZE))} voxels takes {gigabytes:.2f} GB")
    subjects = sorted(Path(folder).glob("OASIS_*"))[:4] if folder else []
    times = [
        seconds_for_brains(subjects[i : i + 2], device) for i in range(0, len(subjects) - 1, 2)
    ]
    missed_targets = [f"registering the CT takes over {MAX_GIGABYTES} GB"] * (
        gigabytes > MAX_GIGABYTES
    )
    missed_targets += [f"registering two brain scans takes over {MAX_SECONDS} s"] * any(
        t > MAX_SECONDS for t in times
    )
    if missed_targets and device == "cuda":
        sys.exit("; ".join(missed_targets))
    if not times:
        print("only the memory was measured. Pass --brains to time registration on brain scans.")
        sys.exit(NOT_RUN_STATUS)


if __name__ == "__main__":
    main(*sys.argv[1:])
