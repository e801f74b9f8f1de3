import pytest
import torch
from lightning import fabric
from lightning.pytorch.accelerators import CUDAAccelerator, MPSAccelerator

from stn.functional._ops.operator import Operator, _reference_runner
from tests.automation.conftest import backbone_batches  # noqa: F401 (a fixture)

with_kernels = Operator.untracked


def without_kernels(operator, *args):
    """Run an operator's reference implementation on the simulated GPU, as Apple's GPU does."""
    if args[0].is_cpu:
        return with_kernels(operator, *args)
    with torch.no_grad():
        return _reference_runner(operator, operator.empty_outputs(args))(*args)


@pytest.fixture(params=["cuda", "mps"])
def simulated(request, monkeypatch):
    """Activate the simulated GPU, and make Lightning take it for an NVIDIA or an Apple GPU."""
    from tests.second_device.device import DEVICE, SimulatedGpu

    gpu = SimulatedGpu(is_apple=request.param == "mps")
    gpu.accelerator, gpu.device = request.param, DEVICE
    accelerator = MPSAccelerator if gpu.is_apple else CUDAAccelerator
    for each in (accelerator, getattr(fabric.accelerators, accelerator.__name__)):
        monkeypatch.setattr(each, "is_available", staticmethod(lambda: True))
    monkeypatch.setattr(accelerator, "parse_devices", staticmethod(lambda devices: [0]))
    monkeypatch.setattr(accelerator, "get_parallel_devices", staticmethod(lambda _: [DEVICE]))
    for method in ("setup", "setup_device", "teardown"):
        monkeypatch.setattr(accelerator, method, lambda *_: None)
    if gpu.is_apple:
        monkeypatch.setattr("stn._base.devices._APPLE_GPU", DEVICE.type)
        monkeypatch.setattr(Operator, "untracked", without_kernels)
    # Tensors that wrap other tensors can't be viewed in inference mode.
    monkeypatch.setattr(torch, "inference_mode", lambda mode=True: torch.set_grad_enabled(not mode))
    with gpu, torch.autograd.set_multithreading_enabled(False):
        yield gpu
    assert gpu.operations, "the test never used the simulated GPU"
