"""Runs scripts/check_gpu on the emulator."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
import torch

import stn.functional as SF
from stn.backends._cuda import _cache
from tests.support.paths import REPOSITORY

pytestmark = pytest.mark.cuda_host
SCRIPT = REPOSITORY / "scripts/check_gpu"
PLANTED = "tests/cuda/planted/faults.py"


def start(folder, *arguments):
    return subprocess.Popen(
        [SCRIPT, "--rehearse", f"--output={folder}", *arguments],
        env=os.environ | {"PYTHON": sys.executable, "STN_CUDA_CACHE": str(folder / "kernels")},
        stdout=subprocess.PIPE,
        text=True,
    )


def results(folder):
    path = folder / "results.jsonl"
    entries = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else [])
    return {e["check"].rpartition("::")[2]: e for e in entries if e["state"] != "planned"}


def test_every_step_reports_in_spite_of_a_failure_a_hang_and_a_crash(tmp_path):
    chosen = "native and (planted or test_wide_pads or reports_no_problem or than_a_block and flip)"
    check = start(tmp_path, "--patience=40", "--", PLANTED, "-k", chosen)
    output, found = check.communicate()[0], results(tmp_path)
    assert check.returncode == 1, output

    def verdict(name):
        entry = found[f"test_planted_{name}[emulator-native]"]
        return entry["state"], entry["why"]

    assert verdict("failure") == ("FAILED", "AssertionError: planted")
    assert verdict("hang") == ("FAILED", "hung for 40 s; operators.log shows where")
    assert verdict("crash") == ("FAILED", "crashed with exit status -9")
    assert verdict("skip") == ("not run", "planted")
    assert verdict("lack_of_memory") == ("not run", "the GPU has too little memory")
    assert "in test_planted_hang" in (tmp_path / "operators.log").read_text()
    counts = [
        line for line in (tmp_path / "summary.txt").read_text().splitlines() if line[0] != " "
    ]
    assert counts == [
        "doctor: 1 passed, 0 failed, 0 not run",
        "operators: 1 passed, 3 failed, 2 not run",
        "use: 1 passed, 0 failed, 1 not run",
        "graph: 0 passed, 0 failed, 1 not run",
        "registration: 0 passed, 0 failed, 1 not run",
        "huge: 2 passed, 0 failed, 0 not run",
        "sanitizer: 0 passed, 0 failed, 1 not run",
        "benchmark: 1 passed, 0 failed, 0 not run",
    ]
    assert all(line in output for line in counts) and "max_pool2d [64,1,28,28]" in output
    assert "ms as a graph" in output


def test_steps_cut_off_by_the_time_limit_are_not_failures(tmp_path):
    check = start(tmp_path, "--seconds=0.2")
    output = check.communicate()[0]
    assert check.returncode == 3 and output.count("0 passed, 0 failed, 1 not run") == 8, output


def test_an_interrupted_check_still_reports(tmp_path):
    check = start(
        tmp_path, "operators", "benchmark", "--", PLANTED, "-k", "native and planted_hang"
    )
    while not results(tmp_path):
        assert check.poll() is None
        time.sleep(0.1)
    (hung,) = results(tmp_path).values()
    check.send_signal(signal.SIGTERM)
    output = check.communicate()[0]
    assert check.returncode == 3 and output.count("1 not run: interrupted") == 2, output
    with pytest.raises(ProcessLookupError):
        os.kill(hung["pid"], 0)


@pytest.mark.slow
def test_prepared_variants_need_no_compiler(tmp_path, monkeypatch):
    from stn.backends._cuda import _compiler
    from tests.cuda.machine_code import variants_of

    check = start(tmp_path, "--prepare=90", "--", "-k", "noting and test_lazy_conjugates")
    assert check.wait() == 0, check.stdout.read()
    monkeypatch.setenv("STN_CUDA_CACHE", str(tmp_path / "kernels"))
    _compiler.build()
    monkeypatch.delattr(_compiler, "compile_source")

    (variant,) = variants_of(lambda: SF.flip(torch.empty(2, dtype=torch.complex64), [0]))
    assert _compiler.cached_image(variant.source(), 90).startswith(b"\x7fELF")
    assert len(list(_cache.folder().iterdir())) == 2
