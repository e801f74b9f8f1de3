"""Measure the peak memory of `stn align` on a short and a long series of small frames.

Run it as `python scripts/benchmarks/align_memory.py`. It needs tifffile and nibabel.
"""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

LENGTHS, SIDE = (1_000, 10_000), 64
FILES = ("imagej.tif", "compressed.tif", "series.nii.gz")


def write_series(path: Path, count: int) -> None:
    """Write noisy 16-bit frames of cells that wander by a few pixels."""
    import nibabel
    import numpy as np
    import tifffile

    random = np.random.default_rng(0)
    cells = random.uniform(0, SIDE, (25, 2))
    frames = np.empty((count, SIDE, SIDE), np.uint16)
    for index in range(count):
        centers = cells + 4 * np.sin(index / np.array([70, 110])) + random.normal(0, 0.3, 2)
        along_x, along_y = np.exp(-((np.arange(SIDE) - centers.T[..., None]) ** 2) / 12)
        frames[index] = random.poisson(5 + 60 * along_y.T @ along_x)
    if path.name == "imagej.tif":
        tifffile.imwrite(path, frames, imagej=True, metadata={"axes": "TYX"})
    elif path.name == "compressed.tif":
        tifffile.imwrite(path, frames, compression="zlib", metadata=None)
    else:
        nibabel.save(nibabel.Nifti1Image(frames[:, None].T, np.eye(4)), path)


def measure(path: Path, count: int) -> str:
    # A process inherits the peak memory of its parent, so another process makes the series.
    writer = multiprocessing.Process(target=write_series, args=(path, count))
    writer.start()
    writer.join()
    output = path.with_name("out")
    command = [sys.executable, "-m", "stn", "align", f"input={path}", f"output_dir={output}"]
    with subprocess.Popen([*command, "progress=false"], stdout=subprocess.DEVNULL) as process:
        usage = os.wait4(process.pid, 0)[2]
    megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    aligned = json.loads((output / "summary.json").read_text())["ok"]
    seconds = usage.ru_utime + usage.ru_stime
    return f"{aligned:,} of {count:,} frames aligned, {megabytes:.0f} MB, {seconds:.1f} CPU seconds"


if __name__ == "__main__":
    for name in sys.argv[1:] or FILES:
        for length in LENGTHS:
            with tempfile.TemporaryDirectory() as folder:
                print(f"{name}: {measure(Path(folder, name), length)}", flush=True)
