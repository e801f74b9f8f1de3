"""Time short `stn` commands from start to exit, against `python -c "import torch"`."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.report import table
from stn.backends import _calls
from stn.cli._main import _COMMANDS

_BASELINE = '`python -c "import torch"`'

# Each row of the table shows the slowest of its command lines, which are Python's arguments.
_ROWS = {
    _BASELINE: ["-c __import__('torch')"],
    "`stn --help`": ["-m stn --help"],
    "`stn COMMAND --help`, the slowest": [f"-m stn {command} --help" for command in _COMMANDS],
    "`stn register` on two 128x128 images": [
        "-m stn register fixed=a.png moving=b.png output_dir=out"
    ],
    "`stn train trainer.max_steps=1`": ["-m stn train trainer.max_steps=1"],
}


def _write_pair(folder: Path) -> None:
    """Write a smooth random image, and a rotated and shifted copy of it."""
    noise = np.random.default_rng(0).integers(256, size=(16, 16), dtype=np.uint8)
    image = Image.fromarray(noise).resize((128, 128), Image.Resampling.BICUBIC)
    image.save(folder / "a.png")
    image.rotate(5, Image.Resampling.BICUBIC, translate=(3, -2)).save(folder / "b.png")


def _seconds(line: str, threads: int) -> float:
    """Return the wall time of Python with these arguments, in a new folder with two images."""
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
    # An installed package has cached bytecode. Without it, every import would compile its source.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as folder:
        _write_pair(Path(folder))
        command, started = [sys.executable, *line.split()], time.perf_counter()
        result = subprocess.run(command, cwd=folder, env=environment, capture_output=True)
        seconds = time.perf_counter() - started
    if result.returncode:
        raise SystemExit(f"python {line} failed:\n{result.stderr.decode(errors='replace')}")
    return seconds


def measure(threads: int, rounds: int) -> str:
    """Return a table of each command's median time, in seconds and relative to importing torch."""
    _calls.build()  # Otherwise `stn train` would start this build, which slows the other commands.
    times: dict[str, list[float]] = {line: [] for lines in _ROWS.values() for line in lines}
    for _ in range(1 + rounds):
        for line, seconds in times.items():
            seconds.append(_seconds(line, threads))
    # The first round is left out, because it fills the caches of bytecode, fonts and files.
    medians = {
        label: max(statistics.median(times[line][1:]) for line in lines)
        for label, lines in _ROWS.items()
    }
    rows = [[label, f"{s:.2f}", f"{s / medians[_BASELINE]:.2f}"] for label, s in medians.items()]
    return table([["Command", "Seconds", "Relative to importing torch"], *rows])
