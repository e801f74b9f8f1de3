"""Register pairs of scans with one tool: `python run.py TOOL OPTIONS NAME FOLDER...`.

This is a separate program, so that ANTs can be installed in another environment and the peak memory
belongs to one tool. It writes two files into each folder. NAME.npy gives the matching position in
the moving scan for each fixed voxel, and NAME.json gives the time and memory. The time includes
warping the moving scan, but not reading the scans.
"""

from __future__ import annotations

import json
import re
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Register = Callable[[], Any]
ToMovingIndices = Callable[[Any], np.ndarray]


def _indices(size: tuple[int, ...]) -> np.ndarray:
    return np.moveaxis(np.indices(size, dtype=np.float32), 0, -1)


def prepare_ants(
    folder: Path, options: dict[str, Any], scratch: str
) -> tuple[Register, ToMovingIndices]:
    import ants

    fixed, moving = (ants.image_read(str(folder / f"{name}.nii")) for name in ("fixed", "moving"))

    def moving_indices(result: Any) -> np.ndarray:
        path = ants.apply_transforms(fixed, moving, result["fwdtransforms"], compose=scratch + "/")
        world = _indices(fixed.shape) @ (fixed.direction * fixed.spacing).T + fixed.origin
        world += ants.image_read(path).numpy()
        return (world - moving.origin) @ np.linalg.inv(moving.direction * moving.spacing).T

    return lambda: ants.registration(
        fixed, moving, outprefix=scratch + "/", **options
    ), moving_indices


def prepare_stn(folder: Path, options: dict[str, Any], _: str) -> tuple[Register, ToMovingIndices]:
    import torch

    from stn.registration import read_scan, register

    fixed, moving = (read_scan(folder / f"{name}.nii") for name in ("fixed", "moving"))

    def run() -> Any:
        alignment = register(fixed, moving, **options)
        alignment.apply(moving)
        return alignment

    def moving_indices(alignment: Any) -> np.ndarray:
        # The scans are aligned with the world axes, so a 2D slice lies in the x-y plane.
        axes = [*range(fixed.ndim), -1]
        fixed_affine, moving_affine = (
            np.asarray(scan.affine)[axes][:, axes] for scan in (fixed, moving)
        )
        world = (
            _indices(fixed.values.shape[: fixed.ndim]) @ fixed_affine[:-1, :-1].T
            + fixed_affine[:-1, -1]
        )
        moved = np.asarray(alignment.to_moving(torch.from_numpy(world).flatten(0, -2)))
        return (moved.reshape(world.shape) - moving_affine[:-1, -1]) @ np.linalg.inv(
            moving_affine[:-1, :-1]
        ).T

    return run, moving_indices


def _peak_megabytes() -> float:
    # Read /proc instead of calling getrusage, whose peak includes the parent process's memory.
    found = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 / 1e6 if found else float("nan")


def main(tool: str, options: str, name: str, *folders: str) -> None:
    for i, folder in enumerate(map(Path, folders)):
        with tempfile.TemporaryDirectory() as scratch:
            prepare = {"ants": prepare_ants, "stn": prepare_stn}[tool]
            register, moving_indices = prepare(folder, json.loads(options), scratch)
            if i == 0 and len(folders) > 1:
                register()  # Warm up, so that the first timed run doesn't include loading code.
            cpu, wall = time.process_time(), time.perf_counter()
            result = register()
            cost = {"cpu": time.process_time() - cpu, "wall": time.perf_counter() - wall}
            cost["megabytes"] = _peak_megabytes()
            np.save(folder / f"{name}.npy", moving_indices(result).astype(np.float32))
            (folder / f"{name}.json").write_text(json.dumps(cost))


if __name__ == "__main__":
    main(*sys.argv[1:])
