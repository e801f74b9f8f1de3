"""Choosing a backend, and falling back."""

import importlib.metadata
import platform
import warnings

import pytest
import torch

import stn
import stn.functional as SF
from stn.backends import FallbackWarning, _cpu, _cuda, _select
from stn.functional._report import report


@pytest.fixture(autouse=True)
def undecided(monkeypatch):
    def forget():
        _cpu.runnable.cache_clear()
        _cpu.load.cache_clear()
        _select.forget_plans()

    monkeypatch.delenv("STN_BACKEND", raising=False)
    monkeypatch.setattr(_select, "_choices", {})
    forget()
    yield
    forget()


@pytest.fixture
def installed_at(monkeypatch, tmp_path):
    """Pretend that the package is installed in an empty folder, and return its library folder."""
    monkeypatch.setattr(_cpu, "__file__", str(tmp_path / "_cpu.py"))
    monkeypatch.setattr(importlib.metadata, "distributions", lambda **_: [])
    (tmp_path / "lib").mkdir()
    return tmp_path / "lib"


def test_the_widest_build_is_the_default():
    widest = {"AVX512": "avx512", "AVX2": "avx2"}.get(
        torch.backends.cpu.get_cpu_capability(), "scalar"
    )
    assert stn.backend() == ("neon" if platform.machine() in ("aarch64", "arm64") else widest)
    assert stn.backend("meta") == "reference"


@pytest.mark.parametrize("name", ["scalar", "reference"])
def test_forcing(monkeypatch, name):
    monkeypatch.setenv("STN_BACKEND", name)
    with warnings.catch_warnings(action="error"):
        assert stn.backend() == name


def test_forcing_an_unavailable_backend_fails(monkeypatch):
    foreign = "avx2" if "neon" in _cpu.runnable() else "neon"
    monkeypatch.setenv("STN_BACKEND", foreign)
    with pytest.raises(RuntimeError, match=f"STN_BACKEND={foreign} is not available"):
        SF.flip(torch.ones(2), [0])
    assert not report()[0].ok
    monkeypatch.setenv("STN_BACKEND", "sse")
    with pytest.raises(ValueError, match=r"STN_BACKEND must be one of.*'sse'"):
        stn.backend()


def test_forcing_the_gpu_leaves_the_cpu_free_to_fall_back(monkeypatch, installed_at):
    monkeypatch.setenv("STN_BACKEND", "cuda")
    monkeypatch.setattr(_cuda, "load", lambda: None)
    with pytest.warns(FallbackWarning, match="on cpu: the kernels have not been compiled"):
        assert SF.flip(torch.arange(3), [0]).tolist() == [2, 1, 0]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_forcing_a_gpu_that_is_missing_fails(monkeypatch, kind):
    monkeypatch.setenv("STN_BACKEND", "cuda")
    with pytest.raises(RuntimeError, match="STN_BACKEND=cuda is not available: torch finds no"):
        stn.backend(kind)


@pytest.mark.parametrize(
    ("file", "reason"),
    [
        ("not-built.txt", "no compiler here"),
        ("libstn_probe.so", "can't be loaded"),
        ("x", "not been compiled"),
    ],
)
def test_falling_back_warns_once_with_the_reason(installed_at, file, reason):
    (installed_at / file).write_text("no compiler here")
    with pytest.warns(FallbackWarning, match=reason) as caught:
        assert SF.flip(torch.arange(3), [0]).tolist() == [2, 1, 0]
        assert SF.pad(torch.ones(1), (1, 0)).tolist() == [0, 1]
    assert len(caught) == 1 and stn.backend() == "reference"
    assert reason in report()[0].detail


def test_a_stale_library_is_refused(monkeypatch):
    monkeypatch.setattr(_cpu, "INTERFACE_VERSION", -1)
    with pytest.warns(FallbackWarning, match="built from other sources"):
        assert stn.backend() == "reference"


def test_report_notices_a_wrong_result(monkeypatch):
    assert all(check.ok for check in report())
    monkeypatch.setattr(SF, "flip", lambda x, dims: x + 1)
    assert {check.name.split()[1] for check in report() if not check.ok} == {"flip"}


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use this machine's GPU")
def test_the_doctor_reports_a_gpu_that_torch_cannot_use(monkeypatch, tmp_path):
    (tmp_path / "version").write_text("550.54.15\n")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("stn.functional._report._NVIDIA_DRIVER", tmp_path / "version")
    monkeypatch.setattr("stn.functional._report._NVIDIA_DEVICE", tmp_path)
    (failed,) = [check for check in report() if not check.ok]
    assert "driver 550.54.15 is loaded" in failed.detail and "update the driver" in failed.detail
