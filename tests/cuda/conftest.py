import contextlib

import pytest

from stn.backends import _select
from stn.backends._cuda._backend import CudaBackend
from tests.cuda.emulator import EmulatedGpu


@pytest.fixture
def emulate():
    """Return a function that makes an EmulatedGpu serve CPU tensors for the rest of the test."""
    with contextlib.ExitStack() as stack:

        def start(*arguments, **options):
            emulated = EmulatedGpu(*arguments, **options)
            stack.enter_context(_select.using(CudaBackend(lambda device: emulated)))
            return emulated

        yield start
