"""Register pairs of scans with one tool: `python run.py TOOL OPTIONS NAME FOLDER...`.

This is a separate program, so that each tool can be installed in its own environment and its peak
memory can be measured alone. The program writes two files into each folder. NAME.npy gives the
matching position in the moving scan for each fixed voxel. NAME.json gives the CPU and wall time,
the peak memory and any failure message from stn. The times include warping the moving scan, but not
reading the scans.
"""

from __future__ import annotations

import gc
import json
import re
import sys
import tempfile
import time
import warnings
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


def _through(matrix: np.ndarray, indices: np.ndarray) -> np.ndarray:
    mapped = indices @ matrix[:, :-1].T + matrix[:, -1]
    return mapped[..., :-1] / mapped[..., -1:]


def sift_matches(fixed: np.ndarray, moving: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Match SIFT keypoints between two 8-bit images, using Lowe's ratio test.

    Return the (row, column) positions of the matched keypoints in `fixed`, and those in `moving`.
    """
    import cv2

    sift = cv2.SIFT.create()
    (here, first), (there, second) = (sift.detectAndCompute(x, None) for x in (fixed, moving))
    nearest = cv2.BFMatcher().knnMatch(first, second, 2)
    kept = [best for best, other in nearest if best.distance < 0.8 * other.distance]
    points = np.array([here[match.queryIdx].pt[::-1] for match in kept])
    return points, np.array([there[match.trainIdx].pt[::-1] for match in kept])


def prepare_sift(folder: Path, options: dict[str, Any], _: str) -> tuple[Register, ToMovingIndices]:
    import cv2
    import nibabel

    cv2.setNumThreads(1)
    scans: list[Any] = [nibabel.load(folder / f"{name}.nii") for name in ("fixed", "moving")]
    fixed, moving = (np.ascontiguousarray(x.get_fdata().clip(0, 255), np.uint8) for x in scans)

    def run() -> np.ndarray:
        points, targets = sift_matches(fixed, moving)
        matrix = cv2.findHomography(points, targets, cv2.RANSAC)[0] if len(points) > 3 else None
        matrix = np.eye(3) if matrix is None else matrix
        cv2.warpPerspective(moving.T, matrix, fixed.shape, flags=cv2.WARP_INVERSE_MAP | 1)
        return matrix

    return run, lambda matrix: _through(matrix, _indices(fixed.shape))


def prepare_stackreg(
    folder: Path, options: dict[str, Any], _: str
) -> tuple[Register, ToMovingIndices]:
    import ants
    from pystackreg import StackReg

    fixed, moving = (ants.image_read(str(folder / f"{x}.nii")).numpy() for x in ("fixed", "moving"))
    tool = StackReg(StackReg.RIGID_BODY)
    return (
        lambda: tool.register_transform(fixed.T, moving.T),
        lambda _: _through(tool.get_matrix(), _indices(fixed.shape)),
    )


def prepare_stn(folder: Path, options: dict[str, Any], _: str) -> tuple[Register, ToMovingIndices]:
    from stn.registration import RegistrationWarning, read_scan, register

    warnings.simplefilter("ignore", RegistrationWarning)
    fixed, moving = (read_scan(folder / f"{name}.nii") for name in ("fixed", "moving"))

    def run() -> Any:
        alignment = register(fixed, moving, **options)
        alignment.apply(moving)
        return alignment

    def moving_indices(alignment: Any) -> np.ndarray:
        world = _through(fixed.affine.numpy(), _indices(fixed.size))
        return _through(moving.affine.inverse().numpy(), alignment.to_moving(world).numpy())

    return run, moving_indices


TOOLS = {
    "ants": prepare_ants,
    "sift": prepare_sift,
    "stackreg": prepare_stackreg,
    "stn": prepare_stn,
}


def _peak_megabytes() -> float:
    # Read /proc instead of calling getrusage, whose peak includes the parent process's memory.
    found = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 / 1e6 if found else float("nan")


def main(tool: str, options: str, name: str, *folders: str) -> None:
    for i, folder in enumerate(map(Path, folders)):
        with tempfile.TemporaryDirectory() as scratch:
            register, moving_indices = TOOLS[tool](folder, json.loads(options), scratch)
            if i == 0 and len(folders) > 8:
                register()  # Warm up, so that the first timed run doesn't include loading code.
            gc.collect()  # Otherwise one run pays for collecting the objects of all imports.
            cpu, wall = time.process_time(), time.perf_counter()
            result = register()
            cost = {"cpu": time.process_time() - cpu, "wall": time.perf_counter() - wall}
            cost["megabytes"] = _peak_megabytes()
            failure = result.report.failure if tool == "stn" else None
            np.save(folder / f"{name}.npy", moving_indices(result).astype(np.float32))
            (folder / f"{name}.json").write_text(json.dumps(cost | {"failure": failure}))


if __name__ == "__main__":
    main(*sys.argv[1:])
