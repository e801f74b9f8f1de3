import pytest
import torch
from lightning import fabric
from lightning.pytorch.accelerators import CUDAAccelerator, MPSAccelerator

from tests.automation.conftest import backbone_batches  # noqa: F401 (a fixture)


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
    # Tensors that wrap other tensors can't be viewed in inference mode.
    monkeypatch.setattr(torch, "inference_mode", lambda mode=True: torch.set_grad_enabled(not mode))
    with gpu, torch.autograd.set_multithreading_enabled(False):
        yield gpu
    assert gpu.operations, "the test never used the simulated GPU"
