"""The cache of compiled kernels."""

import errno
import multiprocessing
import re
from pathlib import Path

import pytest

from stn.backends._cuda import _cache

pytestmark = pytest.mark.cuda_host
_compiler = pytest.importorskip("stn.backends._cuda._compiler", reason="needs torch's CUDA wheel")

SOURCE = 'extern "C" __global__ void seven(int* to) { *to = 7; }'


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("STN_CUDA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compilations(monkeypatch):
    _compiler.build()  # this call compiles once, so make it before counting
    seen, compile_source = [], _compiler.compile_source
    monkeypatch.setattr(
        _compiler, "compile_source", lambda *a: seen.append(a) or compile_source(*a)
    )
    return seen


def fetch(source=SOURCE, architecture=90):
    image = _compiler.cached_image(source, architecture)
    assert image.startswith(b"\x7fELF") and b"seven" in image
    return image


def test_a_kernel_is_compiled_once(compilations):
    assert fetch() == fetch() and len(compilations) == 1


def test_all_that_shapes_the_code_is_in_the_key(monkeypatch, folder):
    fetch(), fetch(SOURCE.replace("7", "8")), fetch(architecture=75)
    headers = (*_compiler.headers(), (b"new.h", b""))
    for name, changed in (
        ("FLAGS", (*_compiler.FLAGS, "-DNEW")),
        ("build", lambda: "V99.0.1"),
        ("headers", lambda: headers),
    ):
        monkeypatch.setattr(_compiler, name, changed)
        fetch()
    assert len(list(folder.iterdir())) == 6


def test_the_key_has_nvrtcs_patch_version():
    major, minor = _compiler.version()
    assert re.search(rf"V{major}\.{minor}\.\d+", _compiler.build())


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data[:100] + bytes([data[100] ^ 1]) + data[101:],
        lambda data: bytes(len(data)),
    ],
    ids=["empty", "short", "one_bit", "zeros"],
)
def test_a_damaged_entry_is_replaced(folder, compilations, damage):
    image = fetch()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert fetch() == fetch() == image and len(compilations) == 2


def test_an_entry_under_another_name_is_not_trusted(folder):
    _cache.write("one", b"code")
    (folder / "one").rename(folder / "two")
    assert _cache.read("two") is None


def test_a_folder_in_the_place_of_an_entry(folder):
    (folder / "key").mkdir(parents=True)
    _cache.write("key", b"code")
    assert _cache.read("key") is None and len(list(folder.iterdir())) == 1


@pytest.mark.parametrize("home", ["read-only", "a file", "unknown"])
def test_a_home_that_cannot_be_written(monkeypatch, tmp_path, home):
    def refuse(*_, **__):
        raise RuntimeError("no home") if home == "unknown" else OSError(errno.EROFS, "read-only")

    monkeypatch.delenv("STN_CUDA_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    if home == "a file":
        (tmp_path / "home").touch()
    else:  # patch the call, because file permissions wouldn't stop root
        monkeypatch.setattr(Path, "home" if home == "unknown" else "mkdir", refuse)
    assert fetch() and not (tmp_path / "home").is_dir()


def test_a_full_disk_leaves_nothing_behind(monkeypatch, folder):
    def write_half(path, data):
        with path.open("wb") as file:
            file.write(data[: len(data) // 2])
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(Path, "write_bytes", write_half)
    assert fetch() and not list(folder.iterdir())


def _race(start, image):
    start.wait()
    fetch()
    for _ in range(100):
        _cache.write("shared", image)
        assert _cache.read("shared") == image


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_processes_that_race_never_see_half_an_entry(folder, compilations):
    context = multiprocessing.get_context("fork")  # so that the workers needn't import torch
    arguments = (context.Barrier(4), bytes(range(256)) * 400)
    racers = [context.Process(target=_race, args=arguments) for _ in range(4)]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join()
    assert [racer.exitcode for racer in racers] == [0] * 4
    assert fetch() and not compilations and len(list(folder.iterdir())) == 2
