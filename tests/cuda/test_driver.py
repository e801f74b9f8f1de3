"""Tests the CUDA driver calls and the fallbacks, with a fake driver that enforces CUDA's rules."""

import contextlib
import ctypes
import re
import threading
import types

import pytest
import torch

import stn
import stn.functional as SF
from stn._base import torch_private
from stn.backends import FallbackWarning, _calls, _select
from stn.backends._base import Unavailable
from stn.backends._calls import _first_launch
from stn.backends._cuda._backend import CudaBackend
from tests.cuda.emulator import EmulatedGpu
from tests.cuda.emulator.native import SIGNATURES, NativeDriver
from tests.cuda.workloads import assert_like_torch, image, with_gradients
from tests.support.backends import extension

pytestmark = pytest.mark.cuda_host
_driver = pytest.importorskip("stn.backends._cuda._driver", reason="needs torch's CUDA wheel")
bindings = _driver.driver
Status, Mode = bindings.CUresult, bindings.CUstreamCaptureMode

SET_UP = ["cuInit", "cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuDriverGetVersion"]
LOADING = ["cuThreadExchangeStreamCaptureMode", "cuModuleLoadData", "cuModuleGetFunction"]


class Native(NativeDriver):
    """The fake driver's C interface, which the C++ extension calls."""

    def __init__(self, driver):
        super().__init__()
        self.driver, self.launches = driver, 0

    def current_stream(self, device, stream):
        assert device == 1
        super().current_stream(device, stream)

    def cuLaunchKernel(self, *arguments):
        self.launches += 1
        return int(self.driver.function("cuLaunchKernel")(*arguments[:-1], arguments[-1] or 0)[0])


class Driver:
    """A fake driver. Contexts and the capture mode are per thread, and handles per context."""

    def __init__(self):
        self.emulated, self.variants = EmulatedGpu(), {}
        self.native, self.mode = Native(self), Mode.CU_STREAM_CAPTURE_MODE_GLOBAL
        self.streams, self.calls = [], []
        self.failing, self.error = None, Status.CUDA_ERROR_UNKNOWN

    @property
    def stack(self):
        return self.native.stack

    def function(self, name):
        def call(*arguments):
            self.calls.append((name, arguments))
            if name == self.failing:
                return self.error, None
            return Status.CUDA_SUCCESS, getattr(self, name)(*arguments)

        call.__name__ = name
        return call

    def cuInit(self, flags):
        assert flags == 0

    def cuDriverGetVersion(self):
        return 13010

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


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")


@pytest.fixture(params=["native", "python"])
def driver(request, monkeypatch, cache):
    """Make the real CUDA backend serve CPU tensors, as if they were on the second of two GPUs."""
    fake = Driver()
    fake.path, fake.checks = request.param, False
    monkeypatch.setattr(_driver, "_entry_points", lambda: fake.native.entry_points)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    functions = {name: fake.function(name) for name in vars(Driver) if name.startswith("cu")}
    module = types.SimpleNamespace(CUresult=Status, CUstreamCaptureMode=Mode, **functions)
    monkeypatch.setattr(_driver, "driver", module)
    monkeypatch.setattr(torch.cuda, "get_device_capability", {1: (9, 0)}.get)
    monkeypatch.setattr(torch.cuda, "get_device_name", {1: "NVIDIA H100"}.get)
    monkeypatch.setattr(torch_private, "cuda_current_stream", lambda _: fake.native.stream)
    monkeypatch.setenv("STN_CUDA_CACHE", str(cache))

    class Gpu(_driver.DriverGpu):
        def __init__(self, index):
            super().__init__(index)
            self.verdicts = self.verdicts if fake.checks else None

        def load(self, variant):
            fake.loading = variant
            return super().load(variant)

    fake.backend = CudaBackend(lambda device: Gpu(1))
    with _calls.using(extension() if fake.path == "native" else None), _select.using(fake.backend):
        yield fake
    assert not any(fake.native.stacks.values()), "a context was left current"
    assert fake.mode == Mode.CU_STREAM_CAPTURE_MODE_GLOBAL


def flips():
    return SF.flip(torch.arange(3), [0]).tolist() == [2, 1, 0]


def test_a_warp_and_its_gradients_go_through_the_driver(driver):
    x = image((2, 3, 9, 11))
    assert_like_torch("warp", x, with_gradients("warp", x))
    assert {context for context, _ in driver.variants.values()} == {101}
    assert len(driver.streams) >= 3
    assert driver.native.launches == (len(driver.streams) if driver.path == "native" else 0)


def test_a_first_use_is_checked_on_the_callers_stream(driver, monkeypatch, tmp_path):
    entered, modes = [], []

    def enter(what):
        entered.append(what)
        return contextlib.nullcontext()

    stream = types.SimpleNamespace(device="the second GPU")
    for name, stand_in in {
        "device": enter,
        "stream": enter,
        "current_stream": {1: stream}.get,
        "get_sync_debug_mode": lambda: 2,
        "set_sync_debug_mode": modes.append,
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setenv("STN_CUDA_CACHE", str(tmp_path))
    driver.checks = True
    assert flips() and len(driver.streams) == 2
    assert entered == [1, stream.device, stream] and modes == [0, 2]
    verdicts = driver.backend.gpu_of(None).verdicts
    assert re.fullmatch(r"NVIDIA H100 with driver [\d. ]*for CUDA 13\.1", verdicts.card)
    assert [verdict.outcome for verdict in verdicts.listed()] == ["passed"]


@pytest.mark.parametrize("current", [100, 101])
def test_the_threads_own_context_is_kept(driver, current):
    driver.stack.append(current)
    assert flips() and driver.stack == [current]
    driver.stack.clear()


def test_the_native_path_is_given_every_function_that_it_calls():
    assert {*_driver._NATIVE_CALLS, "current_stream"} == set(SIGNATURES)
    assert ctypes.CDLL(torch._C.__file__).aoti_torch_get_current_cuda_stream


def test_the_native_path_must_pass_one_launch(driver):
    def attempt():
        _first_launch.launch_once(extension(), driver.backend, torch.device("cpu"))

    attempt()
    driver.failing = "cuLaunchKernel"
    with pytest.raises(Unavailable, match="failed its test on cpu: cuLaunchKernel failed"):
        attempt()


def test_each_launch_takes_the_current_stream_on_any_thread(driver):
    assert flips()
    driver.native.stream = 0x7F00
    results = []
    thread = threading.Thread(target=lambda: results.append(flips()))
    thread.start(), thread.join()
    assert results == [True] and driver.streams == [int(bindings.CU_STREAM_LEGACY), 0x7F00]


@pytest.mark.parametrize("driver", ["python"], indirect=True)
@pytest.mark.skipif(torch.cuda.is_available(), reason="a real driver would use the handles")
def test_nvidias_bindings_take_these_arguments(driver):
    """The bindings convert their arguments before they discover that there is no driver."""
    assert flips()
    for name, arguments in dict(driver.calls).items():
        with pytest.raises(RuntimeError, match=r"libcuda|NVIDIA driver"):
            getattr(bindings, name)(*arguments)
    with pytest.raises(TypeError):
        bindings.cuModuleGetFunction(bindings.CUmodule(1), "not bytes")


@pytest.mark.parametrize("name", SET_UP + LOADING + ["cuCtxPushCurrent"])
def test_a_failure_to_load_warns_once_and_falls_back(driver, name):
    driver.failing = name
    with pytest.warns(FallbackWarning, match=f"{name} failed with .*UNKNOWN") as caught:
        assert flips() and SF.pad(torch.ones(1), (1, 0)).tolist() == [0, 1]
    assert len(caught) == 1 and stn.backend() == "reference"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["cuDevicePrimaryCtxRetain", "cuModuleLoadData"])
def test_a_lack_of_memory_fails_one_call_only(driver, monkeypatch, name):
    driver.failing, driver.error = name, Status.CUDA_ERROR_OUT_OF_MEMORY
    with pytest.raises(torch.OutOfMemoryError, match=name):
        flips()
    # torch's allocator must release its unused memory before the call gives up.
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: setattr(driver, "failing", None))
    assert flips() and stn.backend() == "cuda" and driver.streams


def test_a_failure_to_compile_shows_the_compilers_message(driver, monkeypatch):
    monkeypatch.setattr(_driver.Variant, "source", lambda self: "#error planted")
    with pytest.warns(FallbackWarning, match="planted"):
        assert flips()


def test_a_failed_launch_raises(driver):
    driver.failing = "cuLaunchKernel"
    with pytest.raises(RuntimeError, match=r"cuLaunchKernel failed with .*UNKNOWN"):
        flips()
