"""Precompile the CUDA kernels that the GPU check will use. This needs no GPU.

Each kernel is compiled many times, once for each set of compile-time options. Each compiled version
is called a variant.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks.cases import all_cases
from benchmarks.timing import GPU_TRAFFIC, run_once
from gpu_check.steps import STEPS
from stn.backends._cuda import _compiler
from stn.backends._cuda._launch import Variant
from tests.cuda import machine_code, workloads


def prepare(architecture: int, extra: list[str]) -> int:
    """Compile the CUDA kernels for a GPU architecture, and check them for a known ptxas bug.

    The bug drops a negation from the machine code. Each variant of a kernel (one set of
    compile-time options) is checked separately. Return 1 as the exit status if any variant was
    miscompiled. Otherwise return 0.
    """
    variants = _variants_used_by_tests(architecture, extra)
    if not extra:
        variants |= set(machine_code.variants_of(_run_gpu_workloads, architecture))
    print(f"Compiling {len(variants):,} variants into {os.environ['STN_CUDA_CACHE']}")

    def is_miscompiled(variant: Variant) -> bool:
        image = _compiler.cached_image(variant.source(), architecture)
        return image.startswith(b"\x7fELF") and bool(machine_code.lost_negations(image))

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        miscompiled = dict(zip(variants, pool.map(is_miscompiled, variants), strict=True))
    for variant in filter(miscompiled.get, variants):
        print("ptxas miscompiled this kernel variant by dropping a negation:", variant)
    return int(any(miscompiled.values()))


def _variants_used_by_tests(architecture: int, extra: list[str]) -> set[Variant]:
    """Return the CUDA kernels that the tests would launch, each with its compile-time options.

    The tests run on the `noting` backend, which computes with the CPU kernels and records the
    kernels that the CUDA backend would choose.
    """
    with tempfile.TemporaryDirectory() as folder:
        notes = Path(folder, "variants")
        notes.touch()
        variables = {"STN_NOTES": str(notes), "STN_NOTED_ARCHITECTURE": str(architecture)}
        pytest = [sys.executable, "-m", "pytest", "-q", "-n", "auto", "--backends=noting"]
        for tests in (STEPS["operators"].tests, ("tests/cuda/test_training.py", "-m", "")):
            subprocess.run([*pytest, "-k", "noting", *tests, *extra], env=os.environ | variables)
        with notes.open("rb") as file:
            found = set()
            while file.peek(1):
                found.add(pickle.load(file))
    return found


def _run_gpu_workloads() -> None:
    """Run the workloads that the CPU tests don't cover: GPU-only calls, and GPU-sized inputs."""
    for shape in workloads.GPU_SHAPES:
        for memory_format in (torch.contiguous_format, torch.channels_last):
            for name in workloads.CALLS:
                for deterministic_mode in (False, True):
                    with workloads.deterministic(deterministic_mode):
                        workloads.with_gradients(
                            name, torch.empty(shape, memory_format=memory_format)
                        )
    list(workloads.run_all("cpu"))
    for case in all_cases():
        for traffic in GPU_TRAFFIC.values():
            for deterministic_mode in (False, True):
                with workloads.deterministic(deterministic_mode):
                    run_once(case, torch.device("cpu"), traffic)
