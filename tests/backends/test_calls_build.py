"""If the C++ extension cannot be built, calls go through Python and the reason is reported."""

import contextlib
import fcntl
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
import types
import warnings
from pathlib import Path

import psutil
import pytest
import torch

import stn.functional as SF
from stn.backends import FallbackWarning, _calls, _select, call_path
from stn.backends._calls import _build, _builder, _first_launch
from stn.functional import _try_extension
from stn.functional._report import report
from tests.support.backends import extension

GPU = torch.device("cuda")


@pytest.fixture(autouse=True)
def compiler(monkeypatch, tmp_path):
    """Start with an empty cache, no selected call path, and a compiler that copies a real build.

    compiler(script) replaces that compiler with a shell script, with its output in $output.
    """
    script = tmp_path / "compiler"

    def write(body):
        script.write_text(f'#!/bin/sh\necho >>"$0.log"\nfor output; do :; done\n{body}\n')
        script.chmod(0o755)

    write.copy = f'cp {shlex.quote(extension().__spec__.origin)} "$output"'
    write.runs = lambda: len(log.read_text()) if (log := Path(f"{script}.log")).exists() else 0
    write(write.copy)
    monkeypatch.setattr(_build, "free_memory", lambda: 8e9)
    monkeypatch.setenv("CXX", shlex.quote(str(script)))
    monkeypatch.setenv("STN_CALLS_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("STN_CALL_PATH", raising=False)
    with _calls.using(None):
        restart()
        yield write


@pytest.fixture
def first_gpu_call(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 0)
    monkeypatch.setattr(_first_launch, "launch_once", lambda *_: None)
    return lambda: _calls.choose(GPU, _select.choose("cpu").native)


def restart():
    _select.forget_plans()
    _calls.extension = None
    _calls._chosen.clear()
    _calls.waiting.clear()
    _calls._has_started_a_build, _calls._calls_while_waiting = False, 0


def make_many_calls():
    for _ in range(_calls._CALLS_BETWEEN_CACHE_CHECKS + 1):
        assert SF.flip(torch.arange(3), [0]).tolist() == [2, 1, 0]


def await_builder():
    with (_build._entry() / "background.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)


def await_compiler(tmp_path):
    """Wait for a compiler script that starts with HELD, and return its process."""
    while not (tmp_path / "compiler.pid").exists():
        time.sleep(0.02)
    return psutil.Process(int((tmp_path / "compiler.pid").read_text()))


HELD = 'echo $$ >"$0.new"; mv "$0.new" "$0.pid"; until [ -e "$0.go" ]; do sleep 0.05; done'


@pytest.fixture
def untested_builds(monkeypatch):
    """Skip the self-test of each build, which takes seconds."""
    job = _build._job
    monkeypatch.setattr(_build, "_job", lambda kind: job(kind)._replace(test=["true"]))


def assert_call_path(name, reason=""):
    for _ in range(2):
        x = torch.tensor([1.0, 2, 3], requires_grad=True)
        output = SF.pad(x, (2, 0), "reflect")
        assert output.tolist() == [3, 2, 1, 2, 3]
        assert torch.autograd.grad(output.sum(), x)[0].tolist() == [1, 2, 2]
    assert isinstance(output.grad_fn, torch.autograd.function.BackwardCFunction) == (
        name == "python"
    )
    (line,) = (check for check in report() if check.name == "cpu call path")
    assert line.ok and line.detail.startswith(name) and reason in line.detail, line


def test_a_few_calls_start_no_build_and_take_one_that_is_there(compiler, capsys):
    with warnings.catch_warnings(action="error"):
        assert_call_path("python", "not built yet")
    assert compiler.runs() == 0 and not Path(os.environ["STN_CALLS_CACHE"]).exists()
    _calls.build()
    assert_call_path("native")
    restart()
    assert_call_path("native")
    assert compiler.runs() == 1 and capsys.readouterr().err.count("\n") == 1


def test_a_warm_loop_starts_the_build_and_switches_to_it(compiler, untested_builds, tmp_path):
    compiler(f"{HELD}; {compiler.copy}")
    make_many_calls()
    process = await_compiler(tmp_path)
    assert process.nice() == 19 and os.getpgid(process.pid) != os.getpgid(0)
    assert process not in psutil.Process().children(recursive=True)
    assert_call_path("python", "being built in the background")
    (tmp_path / "compiler.go").touch()
    await_builder()
    make_many_calls()
    assert _calls.extension is not None and not _calls.waiting and compiler.runs() == 1
    assert_call_path("native")


def test_the_first_call_on_a_gpu_starts_the_build(compiler, untested_builds, first_gpu_call):
    with warnings.catch_warnings(action="error"):
        assert first_gpu_call() == ("python", "the C++ extension is being built in the background")
    await_builder()
    assert first_gpu_call().name == "native" and compiler.runs() == 1
    assert_call_path("native")


def test_a_killed_build_is_left_to_the_next_process(compiler, untested_builds, tmp_path):
    compiler(f'touch "$output"; {HELD}')
    make_many_calls()
    os.killpg(os.getpgid(await_compiler(tmp_path).pid), signal.SIGKILL)
    await_builder()
    compiler(compiler.copy)
    make_many_calls()
    assert_call_path("python", "build was killed")
    restart(), make_many_calls(), await_builder()
    assert_call_path("native")
    assert sorted(path.suffix for path in _build._entry().iterdir()) == [".lock", ".so"]


def test_the_doctor_does_not_wait_for_a_starved_build(compiler, untested_builds, tmp_path):
    compiler(f"case $output in */background/*) {HELD};; esac; {compiler.copy}")
    make_many_calls(), await_compiler(tmp_path)
    _calls.build()
    assert_call_path("native")
    (tmp_path / "compiler.go").touch()
    await_builder(), restart()
    assert_call_path("native")


def test_a_build_ends_soon_after_its_program(compiler, tmp_path):
    compiler(HELD)
    _build._entry().mkdir(parents=True)
    job = json.dumps(_build._job("background")._replace(grace_seconds=0))
    script = ["sh", "-c", '"$@"; read line', "sh", sys.executable, "-I", _builder.__file__, job]
    with subprocess.Popen(script, stdin=subprocess.PIPE):
        process = await_compiler(tmp_path)
    with contextlib.suppress(psutil.NoSuchProcess):
        for _ in range(3000):
            if process.status() == psutil.STATUS_ZOMBIE:
                break
            time.sleep(0.02)
        else:
            pytest.fail("the compiler is still running")
    assert not list(_build._entry().iterdir())


@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        (_build, "free_memory", lambda: 1e9, "under 3 GB of memory is free"),
        (shutil, "disk_usage", lambda _: types.SimpleNamespace(free=1e6), "too full"),
        (torch.utils.data, "get_worker_info", object, "not built yet"),
        (sys, "frozen", True, "this application has none"),
        (shutil, "which", lambda _: None, "needs a C++ compiler"),
    ],
    ids=["memory", "disk", "loader_worker", "frozen", "compiler"],
)
def test_where_no_build_is_started(compiler, monkeypatch, owner, name, value, reason):
    monkeypatch.setattr(owner, name, value, raising=False)
    make_many_calls()
    assert_call_path("python", reason)
    assert compiler.runs() == 0


def test_a_graph_capture_postpones_the_choice(compiler, first_gpu_call, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert first_gpu_call().name == "python" and compiler.runs() == 0 and not _calls._chosen


def test_no_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    _calls.build()
    assert_call_path("python", "needs a C++ compiler, and no-such-compiler was not found")


def test_no_python_headers(monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_path", lambda _: str(tmp_path))
    _calls.build()
    assert_call_path("python", "needs Python's headers")


def test_an_unsupported_torch(compiler, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.110.0")
    _calls.build()
    assert_call_path("python", "not 2.110.0")
    assert compiler.runs() == 0


def test_a_failed_build_is_repeated_on_request_or_a_day_later(compiler, first_gpu_call):
    compiler("echo 'a.h:1: error: planted' >&2; echo more >&2; exit 1")
    first_gpu_call(), await_builder()
    for _ in range(2):
        with pytest.warns(FallbackWarning, match="did not compile: a.h:1: error: planted"):
            assert first_gpu_call().name == "python"
        restart()
    assert compiler.runs() == 1
    _calls.build()
    assert_call_path("python", "planted")
    assert compiler.runs() == 2
    os.utime(_build._entry() / _builder.FAILURE, (0, time.time() - 25 * 3600))
    restart(), first_gpu_call(), await_builder()
    assert compiler.runs() == 3


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("int x = (__builtin_trap(), 0);", "exit status -"),
        ("", "does not define module export function"),
    ],
    ids=["crashes", "is_empty"],
)
def test_a_build_that_fails_its_test_is_never_loaded(compiler, source, reason):
    compiler(f"echo '{source}' | c++ -shared -fPIC -x c++ - -o \"$output\"")
    _calls.build()
    assert_call_path("python", reason)
    assert not list(_build._entry().rglob("*.so"))


def test_the_self_test_notices_wrong_results(monkeypatch):
    class Wrong:
        call_operator = run_kernels = forget = staticmethod(lambda *_: None)

        def call_function(self, function, args, kwargs):
            result = function(*args, **kwargs)
            return result + 1 if torch.is_tensor(result) else result

    monkeypatch.setattr(_build, "open_file", lambda _: Wrong())
    with pytest.raises(SystemExit, match="results differ"):
        _try_extension._main(Path())


@pytest.mark.parametrize("length", [0, 5000])
def test_a_damaged_build_is_not_loaded_and_is_replaced(monkeypatch, length):
    real = Path(extension().__spec__.origin)
    _build._entry().mkdir(parents=True)
    (_build._entry() / real.name).write_bytes(real.read_bytes()[:length])
    assert_call_path("python", "is damaged")
    monkeypatch.setattr(sys, "executable", "true")  # skips the build's self-test
    _calls.build()
    assert_call_path("native")


def test_a_cache_that_cannot_be_written(compiler, tmp_path):
    (tmp_path / "cache").touch()  # permissions wouldn't stop root
    make_many_calls()
    assert_call_path("python", "the cache can't be written; set STN_CALLS_CACHE")
    _calls.build()
    assert_call_path("python", "the cache can't be written; set STN_CALLS_CACHE")


def test_calls_use_python_while_another_process_builds(compiler, first_gpu_call):
    real = Path(extension().__spec__.origin)
    _build._entry().mkdir(parents=True)
    with (_build._entry() / "background.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert first_gpu_call() == ("python", "the C++ extension is being built in the background")
        (_build._entry() / real.name).write_bytes(real.read_bytes())
    assert first_gpu_call().name == "native" and compiler.runs() == 0


@pytest.mark.slow
def test_processes_that_build_at_once_compile_once(compiler):
    compiler(f"sleep 1; {compiler.copy}")
    command = [sys.executable, "-m", "stn.backends._calls"]
    racers = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for _ in range(3)]
    said = "".join(racer.communicate()[1] for racer in racers)
    assert [racer.returncode for racer in racers] == [0] * 3 and "through Python" not in said
    assert compiler.runs() == 1
    assert_call_path("native")


@pytest.mark.slow
def test_programs_that_start_together_leave_one_build_for_the_next(compiler):
    loop = "import stn, torch; [stn.functional.flip(torch.ones(2), [0]) for _ in range(300)]"
    racers = [subprocess.Popen([sys.executable, "-c", loop]) for _ in range(2)]
    assert [racer.wait() for racer in racers] == [0, 0]
    await_builder()
    assert_call_path("native")
    assert compiler.runs() == 1


def test_forcing_a_path(compiler, monkeypatch):
    monkeypatch.setenv("STN_CALL_PATH", "python")
    make_many_calls()
    _calls.build()
    assert_call_path("python", "selected by STN_CALL_PATH")
    assert compiler.runs() == 0
    monkeypatch.setenv("STN_CALL_PATH", "native")
    compiler("exit 1")
    with pytest.raises(
        RuntimeError, match=r"STN_CALL_PATH=native is not available.*did not compile"
    ):
        SF.flip(torch.ones(2), [0])
    monkeypatch.setenv("STN_CALL_PATH", "c++")
    with pytest.raises(ValueError, match=r"must be native or python, got 'c\+\+'"):
        call_path()


def test_a_build_that_cannot_be_loaded_does_not_hide_a_good_one(monkeypatch, tmp_path):
    monkeypatch.setenv("STN_CALLS_CACHE", str(tmp_path))
    (entry := _build._entry()).mkdir()
    bad, good = sorted([b"one build", b"another build"], key=_builder.digest)
    for content in (bad, good):
        (entry / f"{_builder.digest(content)}.so").write_bytes(content)

    def open_file(path):
        if path.read_bytes() == bad:
            raise ImportError("GLIBC_2.99 not found")
        return path.read_bytes()

    monkeypatch.setattr(_build, "open_file", open_file)
    assert _build.load() == good


def test_each_c_library_has_its_own_builds(monkeypatch):
    before = _build._entry()
    monkeypatch.setattr("platform.libc_ver", lambda: ("glibc", "2.17"))
    assert _build._entry() != before
