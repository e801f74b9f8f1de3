"""Test and time the CUDA kernels within a time limit. A summary is printed even if time runs out.

The exit status is 0 if every check passed, 1 if any check failed, and 3 if none failed but some
were not run. Arguments after `--` go to pytest.
"""

from __future__ import annotations

import argparse
import os
import shutil
import signal
import sys
import time
from pathlib import Path

from gpu_check import processes
from gpu_check.journal import FAILED, NOT_RUN, NOT_RUN_STATUS, PLANNED, STARTED, Journal
from gpu_check.steps import STEPS


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/check_gpu", description=__doc__)
    add = parser.add_argument
    add("steps", nargs="*", metavar="STEP", help=f"any of: {' '.join(STEPS)} (default: all)")
    add("--seconds", type=float, default=560, help="the total time limit (default: 560)")
    add("--patience", type=float, default=60, help="the timeout per test in seconds (default: 60)")
    add("--output", type=Path, default=Path("build/gpu-check"), help="the folder for the results")
    add(
        "--prepare",
        type=int,
        metavar="SM",
        help="only compile the kernels, for this GPU architecture (90 for an H100)",
    )
    add("--mnist", default="", metavar="FOLDER", help="the full MNIST data, for the `graph` step")
    add("--brains", default="", metavar="FOLDER", help="OASIS volumes, for the `registration` step")
    add("--rehearse", action="store_true", help="run on the CUDA emulator, which needs no GPU")
    arguments = sys.argv[1:]
    separator = arguments.index("--") if "--" in arguments else len(arguments)
    options = parser.parse_args(
        arguments[:separator], argparse.Namespace(extra=arguments[separator + 1 :])
    )
    if unknown := set(options.steps) - set(STEPS):
        parser.error(f"unknown step {', '.join(unknown)}; choose from {', '.join(STEPS)}")
    options.steps = [name for name in STEPS if name in (options.steps or STEPS)]
    return options


def _run_step(journal: Journal, name: str, deadline: float, options: argparse.Namespace) -> None:
    step, device = STEPS[name], "cpu" if options.rehearse else "cuda"
    if name == "doctor":
        processes.run_program(journal, name, ["-m", "gpu_check.doctor", device], deadline)
    elif name == "graph":
        program = ["-m", "gpu_check.graph", device, options.mnist]
        processes.run_program(journal, name, program, deadline)
    elif name == "registration":
        program = ["-m", "gpu_check.registration", device, options.brains]
        processes.run_program(journal, name, program, deadline)
    elif name == "benchmark":
        rows = [r"\[64,1,28,28\]"] if options.rehearse else []
        program = ["scripts/benchmark.py", *rows, f"--device={device}", "--quick"]
        processes.run_program(journal, name, program, deadline)
    else:
        paths = ("emulator-native", "emulator") if options.rehearse else ("cuda", "cuda-python")
        arguments = [*step.tests, f"--backends={','.join(paths[: 1 + step.both_paths])}"]
        workers = min(step.workers, os.cpu_count() or 1)
        processes.run_tests(
            journal, name, [*arguments, *options.extra], deadline, workers, options.patience
        )


def _run_steps(options: argparse.Namespace) -> int:
    journal, start = Journal(options.output.resolve()), time.time()
    shutil.rmtree(journal.folder / "claims", ignore_errors=True)
    (journal.folder / "claims").mkdir(parents=True)
    for name in ("results.jsonl", *(f"{step}.log" for step in options.steps)):
        (journal.folder / name).write_bytes(b"")

    weights = [STEPS[name].time_weight for name in options.steps]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    why = processes.OUT_OF_TIME
    try:
        for done, name in enumerate(options.steps, 1):
            print(f"== {name}, at {time.time() - start:.0f} s")
            _run_step(
                journal, name, start + options.seconds * sum(weights[:done]) / sum(weights), options
            )
            _mark_unfinished(journal, name, why)
    except KeyboardInterrupt:
        why = "interrupted"
    for name in options.steps:
        _mark_unfinished(journal, name, why)
    shutil.rmtree(journal.folder / "claims")

    summary = "\n".join(journal.summary(name) for name in options.steps)
    (journal.folder / "summary.txt").write_text(summary + "\n", encoding="utf-8")
    print(f"\n{summary}\nIt took {time.time() - start:.0f} s. The details are in {options.output}")
    states = {entry["state"] for entry in journal.latest.values()}
    return 1 if FAILED in states else NOT_RUN_STATUS if NOT_RUN in states else 0


def _mark_unfinished(journal: Journal, step: str, why: str) -> None:
    """Record every check of `step` that has no result yet as not run, with `why` as the reason."""
    journal.read_new_entries()
    unfinished = [entry["check"] for entry in journal.entries(step, PLANNED, STARTED)]
    journal.write(step, NOT_RUN, *(unfinished if journal.has_entries(step) else [step]), why=why)
    journal.read_new_entries()


def main() -> int:
    options = _options()
    os.environ.setdefault("STN_CUDA_CACHE", str(Path("build/gpu-kernels").resolve()))
    os.environ["OMP_NUM_THREADS"] = "1"
    if options.prepare:
        from gpu_check.prepare import prepare

        return prepare(options.prepare, options.extra)
    if not options.rehearse:
        # With this setting, a CUDA kernel that fails to compile raises an error, instead of being
        # replaced by a fallback implementation.
        os.environ["STN_BACKEND"] = "cuda"
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # torch's deterministic mode needs this.
    return _run_steps(options)


sys.exit(main())
