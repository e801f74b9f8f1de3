import contextlib

import pytest
import torch

import stn
from stn.backends import _select
from stn.backends._cuda._backend import CudaBackend
from tests.cuda.emulator import EmulatedBackend, EmulatedGpu

REAL = torch.version.cuda is not None and torch.cuda.is_available()
collect_ignore = [] if REAL else ["gpu"]


@pytest.fixture(params=[pytest.param("emulator", marks=pytest.mark.cuda_host), *["cuda"] * REAL])
def gpu(request):
    """The device for a test that runs on the emulator, and on a GPU if there is one."""
    if request.param == "emulator":
        with _select.using(EmulatedBackend()):
            yield torch.device("cpu")
    else:
        yield request.getfixturevalue("real_gpu")


@pytest.fixture
def real_gpu():
    assert stn.backend("cuda") == "cuda"
    yield torch.device("cuda")
    torch.cuda.synchronize()
    assert stn.backend("cuda") == "cuda", "the kernels were given up during this test"


@pytest.fixture
def emulate():
    """emulate(...) puts one EmulatedGpu(...) behind CPU tensors for the rest of the test."""
    with contextlib.ExitStack() as stack:

        def start(*arguments, **options):
            emulated = EmulatedGpu(*arguments, **options)
            stack.enter_context(_select.using(CudaBackend(lambda device: emulated)))
            return emulated

        yield start
