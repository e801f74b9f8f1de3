"""Registers pairs with one tool: `python run.py TOOL OPTIONS NAME FOLDER...`.

It is a program of its own, so that ANTs can live in another environment and peak memory is one
tool's. Into each folder go NAME.npy, with the index in the moving scan of every fixed voxel, and
NAME.json, with the time and memory. Reading the scans is not timed; warping the moving one is.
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
Landing = Callable[[Any], np.ndarray]


def _indices(size: tuple[int, ...]) -> np.ndarray:
    return np.moveaxis(np.indices(size, dtype=np.float32), 0, -1)


def ants_on(folder: Path, options: dict[str, Any], scratch: str) -> tuple[Register, Landing]:
    import ants

    fixed, moving = (ants.image_read(str(folder / f"{name}.nii")) for name in ("fixed", "moving"))

    def landing(result: Any) -> np.ndarray:
        path = ants.apply_transforms(fixed, moving, result["fwdtransforms"], compose=scratch + "/")
        world = _indices(fixed.shape) @ (fixed.direction * fixed.spacing).T + fixed.origin
        world += ants.image_read(path).numpy()
        return (world - moving.origin) @ np.linalg.inv(moving.direction * moving.spacing).T

    return lambda: ants.registration(fixed, moving, outprefix=scratch + "/", **options), landing


def stn_on(folder: Path, options: dict[str, Any], _: str) -> tuple[Register, Landing]:
    import torch

    from stn.registration import read_scan, register

    fixed, moving = (read_scan(folder / f"{name}.nii") for name in ("fixed", "moving"))

    def run() -> Any:
        alignment = register(fixed, moving, **options)
        alignment.apply(moving)
        return alignment

    def landing(alignment: Any) -> np.ndarray:
        # The files are aligned with the world's axes, so a slice's plane is x and y.
        axes = [*range(fixed.ndim), -1]
        there, back = (np.asarray(scan.affine)[axes][:, axes] for scan in (fixed, moving))
        world = _indices(fixed.values.shape[: fixed.ndim]) @ there[:-1, :-1].T + there[:-1, -1]
        moved = np.asarray(alignment.to_moving(torch.from_numpy(world).flatten(0, -2)))
        return (moved.reshape(world.shape) - back[:-1, -1]) @ np.linalg.inv(back[:-1, :-1]).T

    return run, landing


def _peak_megabytes() -> float:
    # getrusage would count the parent's memory too.
    found = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 / 1e6 if found else float("nan")


def main(tool: str, options: str, name: str, *folders: str) -> None:
    for i, folder in enumerate(map(Path, folders)):
        with tempfile.TemporaryDirectory() as scratch:
            prepare = {"ants": ants_on, "stn": stn_on}[tool]
            register, landing = prepare(folder, json.loads(options), scratch)
            if i == 0 and len(folders) > 1:
                register()  # of many quick runs, the first would also pay for loading code
            cpu, wall = time.process_time(), time.perf_counter()
            result = register()
            cost = {"cpu": time.process_time() - cpu, "wall": time.perf_counter() - wall}
            cost["megabytes"] = _peak_megabytes()
            np.save(folder / f"{name}.npy", landing(result).astype(np.float32))
            (folder / f"{name}.json").write_text(json.dumps(cost))


if __name__ == "__main__":
    main(*sys.argv[1:])
