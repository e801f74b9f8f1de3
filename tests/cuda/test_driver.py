"""The calls into the CUDA driver, against a stand-in that keeps its rules, and falling back."""

import threading
import types

import pytest
import torch

import stn
import stn.functional as SF
from stn.backends import FallbackWarning, _select
from stn.backends._cuda._backend import CudaBackend
from tests.cuda.emulator import EmulatedGpu
from tests.cuda.workloads import assert_like_torch, image, with_gradients

pytestmark = pytest.mark.cuda_host
_driver = pytest.importorskip("stn.backends._cuda._driver", reason="needs torch's CUDA wheel")
bindings = _driver.driver
Status, Mode = bindings.CUresult, bindings.CUstreamCaptureMode

SET_UP = ["cuInit", "cuDeviceGet", "cuDevicePrimaryCtxRetain"]
LOADING = ["cuThreadExchangeStreamCaptureMode", "cuModuleLoadData", "cuModuleGetFunction"]


class Driver:
    """Contexts and the capture mode belong to a thread, and handles to a context."""

    def __init__(self):
        self.emulated, self.variants = EmulatedGpu(), {}
        self.stacks, self.mode = {}, Mode.CU_STREAM_CAPTURE_MODE_GLOBAL
        self.stream, self.streams, self.calls, self.failing = 0, [], [], None

    @property
    def stack(self):
        return self.stacks.setdefault(threading.get_ident(), [])

    def function(self, name):
        def call(*arguments):
            self.calls.append((name, arguments))
            if name == self.failing:
                return Status.CUDA_ERROR_OUT_OF_MEMORY, None
            return Status.CUDA_SUCCESS, getattr(self, name)(*arguments)

        call.__name__ = name
        return call

    def cuInit(self, flags):
        assert flags == 0

    def cuDeviceGet(self, index):
        return bindings.CUdevice(index)

    def cuDevicePrimaryCtxRetain(self, device):
        return bindings.CUcontext(100 + int(device))

    def cuCtxPushCurrent(self, context):
        self.stack.append(int(context))

    def cuCtxPopCurrent(self):
        return bindings.CUcontext(self.stack.pop())

    def cuThreadExchangeStreamCaptureMode(self, mode):
        before, self.mode = self.mode, mode
        return before

    def cuModuleLoadData(self, image):
        assert image.startswith(b"\x7fELF") and self.mode == Mode.CU_STREAM_CAPTURE_MODE_RELAXED
        self.image = image
        return bindings.CUmodule(self.stack[-1])

    def cuModuleGetFunction(self, module, name):
        assert int(module) == self.stack[-1] and name + b"\0" in self.image
        self.variants[len(self.variants) + 1] = (self.stack[-1], self.loading)
        return bindings.CUfunction(len(self.variants))

    def cuLaunchKernel(self, function, x, y, z, threads, *rest):
        context, variant = self.variants[int(function)]
        *unused, stream, parameters, extra = rest
        assert (context, z, unused, extra) == (self.stack[-1], 1, [1, 1, 0], 0)
        self.streams.append(stream)
        self.emulated.run(self.emulated.load(variant), (x, y), threads, parameters, [0, 2**63])


@pytest.fixture
def driver(monkeypatch, tmp_path):
    """Serves CPU tensors by the real backend, as the second of two GPUs."""
    fake = Driver()
    functions = {name: fake.function(name) for name in vars(Driver) if name.startswith("cu")}
    module = types.SimpleNamespace(CUresult=Status, CUstreamCaptureMode=Mode, **functions)
    monkeypatch.setattr(_driver, "driver", module)
    monkeypatch.setattr(torch.cuda, "get_device_capability", {1: (9, 0)}.get)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: fake.stream, raising=False)
    monkeypatch.setenv("STN_CUDA_CACHE", str(tmp_path))

    class Gpu(_driver.DriverGpu):
        def load(self, variant):
            fake.loading = variant
            return super().load(variant)

    with _select.using(CudaBackend(lambda device: Gpu(1))):
        yield fake
    assert not any(fake.stacks.values()), "a context was left current"
    assert fake.mode == Mode.CU_STREAM_CAPTURE_MODE_GLOBAL


def flips():
    return SF.flip(torch.arange(3), [0]).tolist() == [2, 1, 0]


def test_a_warp_and_its_gradients_go_through_the_driver(driver):
    x = image((2, 3, 9, 11))
    assert_like_torch("warp", x, with_gradients("warp", x))
    assert {context for context, _ in driver.variants.values()} == {101}
    assert len(driver.streams) >= 3


def test_each_launch_takes_the_current_stream_on_any_thread(driver):
    assert flips()
    driver.stream = 0x7F00
    results = []
    thread = threading.Thread(target=lambda: results.append(flips()))
    thread.start(), thread.join()
    assert results == [True] and driver.streams == [int(bindings.CU_STREAM_LEGACY), 0x7F00]


@pytest.mark.skipif(torch.cuda.is_available(), reason="a real driver would use the handles")
def test_nvidias_bindings_take_these_arguments(driver):
    """They convert their arguments first, and only then find that there is no driver."""
    assert flips()
    for name, arguments in dict(driver.calls).items():
        with pytest.raises(RuntimeError, match=r"libcuda|NVIDIA driver"):
            getattr(bindings, name)(*arguments)
    with pytest.raises(TypeError):
        bindings.cuModuleGetFunction(bindings.CUmodule(1), "not bytes")


@pytest.mark.parametrize("name", SET_UP + LOADING + ["cuCtxPushCurrent"])
def test_a_failure_to_load_warns_once_and_falls_back(driver, name):
    driver.failing = name
    with pytest.warns(FallbackWarning, match=f"{name} failed with .*OUT_OF_MEMORY") as caught:
        assert flips() and SF.pad(torch.ones(1), (1, 0)).tolist() == [0, 1]
    assert len(caught) == 1 and stn.backend() == "reference"


def test_a_failure_to_compile_gives_the_compilers_words(driver, monkeypatch):
    monkeypatch.setattr(_driver.Variant, "source", lambda self: "#error planted")
    with pytest.warns(FallbackWarning, match="planted"):
        assert flips()


def test_a_failed_launch_raises(driver):
    driver.failing = "cuLaunchKernel"
    with pytest.raises(RuntimeError, match=r"cuLaunchKernel failed with .*OUT_OF_MEMORY"):
        flips()
