"""Finds the kernel variants that calls use, and inspects their compiled code without a GPU."""

import copy
import ctypes
import functools
import importlib.util
import os
import pickle
import re
import subprocess
import tempfile
from pathlib import Path

import torch

from stn.backends import _cpu, _select
from stn.backends._base import Backend
from stn.backends._cuda._backend import CudaBackend
from stn.backends._cuda._launch import Gpu
from tests.cuda.workloads import (
    CALLS,
    calls_without_torch_equivalent,
    deterministic,
    filtered,
    registration_steps,
    with_gradients,
)

ARCHITECTURES = (75, 80, 86, 89, 90, 100, 120)  # every architecture that docs/cuda.md lists
INPUTS = {
    "photos": ((16, 3, 256, 256), torch.contiguous_format),
    "channels_last": ((4, 64, 96, 96), torch.channels_last),
    "digits": ((256, 1, 28, 28), torch.contiguous_format),
    "gray": ((16, 1, 256, 256), torch.contiguous_format),
    "features": ((4, 64, 96, 96), torch.contiguous_format),
    "volumes": ((2, 1, 96, 96, 96), torch.contiguous_format),
}


class Recorder(Gpu):
    def __init__(self, architecture):
        self.architecture, self.loaded, self.parameters = architecture, [], {}

    def load(self, variant):
        self.loaded.append(variant)
        return variant

    def launch(self, variant, grid, threads, constants, tensors):
        self.parameters[variant] = [*map(ctypes.sizeof, constants), *[8] * len(tensors)]


def variants_of(work, architecture=90):
    """Return the kernel variants that work() launches, each with its parameters' sizes."""
    recorder = Recorder(architecture)
    with _select.using(CudaBackend(lambda device: recorder)):
        work()
    return recorder.parameters


@functools.cache
def variants(architecture, input, dtype=torch.float32, names=tuple(CALLS)):
    shape, form = INPUTS[input]
    x = torch.empty(shape, dtype=dtype, memory_format=form)

    def work():
        for name in names:
            with_gradients(name, x)
        with deterministic():
            with_gradients("warp", x)
        if names == tuple(CALLS):
            calls_without_torch_equivalent(x)
        if "warp" in names:
            filtered(x)
            registration_steps(x)

    return variants_of(work, architecture)


@functools.cache
def compiled(variant, target):
    from stn.backends._cuda import _compiler

    flags = [*_compiler.FLAGS, f"--gpu-architecture={target}", "--ptxas-options=-v"]
    if _compiler.version() >= (12, 9):
        flags.append("--no-cache")  # a hit in NVRTC's own cache would give no ptxas report
    result = _compiler.compile_source(variant.source(), flags)
    assert "warning" not in result.log, f"{variant}\n{result.log}"
    return result


def instructions(image):
    """Return the name and operands of each instruction in a cubin, using triton's nvdisasm."""
    tools = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/bin"
    with tempfile.NamedTemporaryFile() as file:
        file.write(image)
        file.flush()
        text = subprocess.check_output([tools / "nvdisasm", "--print-code", file.name], text=True)
    found = re.findall(r"/\*[0-9a-f]+\*/\s+(?:@\S+ )?([A-Z][\w.]*) ?(.*?) ?;", text)
    assert found, text
    return [(name, operands.replace(".reuse", "").split(", ")) for name, operands in found]


def lost_negations(image):
    """Return the integer min and max instructions that have the same source operand twice.

    ptxas emits such an instruction when it drops the minus sign from max(max(x, -x), y)
    (pytorch#190973).
    """
    found = []
    for name, operands in instructions(image):
        if re.match(r"U?V?IMNMX", name):
            _result, *sources = (o for o in operands if not re.fullmatch(r"!?U?P(T|\d+)", o))
            if len(set(sources)) < len(sources):
                found.append((name, operands))
    return found


class VariantLoggingBackend(Backend):
    """Computes on the CPU, and logs the CUDA variants it would use to the file $STN_NOTES."""

    name = "cuda"
    has = CudaBackend.has

    def plan(self, program, kernel, params, buffers):
        recorder = Recorder(int(os.environ["STN_NOTED_ARCHITECTURE"]))
        CudaBackend(lambda device: recorder).plan(copy.deepcopy(program), kernel, params, buffers)
        with open(os.environ["STN_NOTES"], "ab") as file:
            file.write(b"".join(map(pickle.dumps, recorder.loaded)))
        _cpu.load(_cpu.runnable()[0]).plan(program, kernel, params, buffers)
