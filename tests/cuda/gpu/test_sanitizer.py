"""Runs the calls of workloads.py under NVIDIA's compute-sanitizer."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.backends import GPUS

if not GPUS:
    pytest.skip("there is no GPU", allow_module_level=True)


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs the CUDA toolkit")
@pytest.mark.parametrize("gpu", GPUS[:1], indirect=True)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_the_sanitizer_finds_no_fault(gpu, tool):
    # NVIDIA's bindings ask the driver for functions that it may lack. The sanitizer would report
    # those requests as API errors.
    options = ["--tool", tool, "--report-api-errors", "no", "--kernel-name", "kns=stn_"]
    done = subprocess.run(
        [
            "compute-sanitizer",
            *options,
            "--error-exitcode",
            "1",
            sys.executable,
            "-m",
            "tests.cuda.workloads",
        ],
        # Without torch's caching allocator, each tensor is a separate allocation to check.
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-2000:]
