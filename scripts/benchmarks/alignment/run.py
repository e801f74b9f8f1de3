"""Align one set with one tool: `python run.py TOOL OPTION FOLDER OUTPUT.npz`.

This is a separate program, so that each tool can be installed in its own environment. The output
holds the CPU `seconds`, and a `result` that maps array indices of the template to those of each
input. For a series it is one matrix for each frame. For a set of subjects it is one position for
each input and each voxel of the template.
"""

from __future__ import annotations

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

Outcome = tuple[float, Any]


def stackreg(folder: Path, reference: str) -> Outcome:
    import tifffile
    from pystackreg import StackReg

    stack, tool = tifffile.imread(folder / "series.tif"), StackReg(StackReg.RIGID_BODY)
    start = time.process_time()
    matrices = tool.register_stack(stack, reference=reference)
    tool.transform_stack(stack)
    return time.process_time() - start, matrices[:, [1, 0, 2]][:, :, [1, 0, 2]]


def _ants_affine(image: Any) -> np.ndarray:
    affine = np.eye(image.dimension + 1)
    affine[:-1] = np.column_stack([image.direction * image.spacing, image.origin])
    return affine


def ants_series(folder: Path, transform: str) -> Outcome:
    import ants

    series = ants.image_read(str(folder / "series.nii"))
    start = time.process_time()
    found = ants.motion_correction(series, type_of_transform=transform)
    seconds, matrices = time.process_time() - start, []
    affine = _ants_affine(ants.slice_image(series, axis=3, idx=0))
    for (path,) in found["motion_parameters"]:
        mapped = [ants.read_transform(path).apply_to_point(p) for p in np.eye(4, 3) * 100]
        matrix = np.eye(4)
        matrix[:3] = np.column_stack([np.subtract(mapped[:3], mapped[3]).T / 100, mapped[3]])
        matrices.append(np.linalg.solve(affine, matrix @ affine))
    return seconds, matrices


def ants_template(folder: Path, transform: str) -> Outcome:
    import ants

    images = [ants.image_read(str(path)) for path in sorted(folder.glob("images/*.nii"))]
    start = time.process_time()
    template = ants.build_template(image_list=images, type_of_transform=transform)
    # `build_template` returns no transforms, so the inputs are registered to its template once
    # more. That is not timed.
    seconds, found = time.process_time() - start, []
    affine, indices = _ants_affine(template), np.moveaxis(np.indices(template.shape), 0, -1)
    for image in images:
        steps = ants.registration(template, image, transform)["fwdtransforms"]
        field = ants.apply_transforms(template, image, steps, compose=f"{tempfile.tempdir}/")
        found.append(indices + ants.image_read(field).numpy() @ np.linalg.inv(affine[:-1, :-1]).T)
    return seconds, found


def ours(folder: Path, transform: str) -> Outcome:
    import nibabel  # noqa: F401  # As for the other tools, imports are not timed.
    import tifffile  # noqa: F401

    from stn.registration import align

    source = next(folder.glob("series.*"), folder / "images")
    start = time.process_time()
    result = align(source, transform)
    aligned = list(result.aligned)
    seconds, template = time.process_time() - start, result.template
    if set(result.motion["status"]) != {"ok"}:
        raise SystemExit(f"align flagged some of the {len(aligned)} inputs in {source}")
    # All inputs of a set have the template's grid.
    affine = template.affine.numpy()
    if transform != "deformable":
        matrices = [each.matrix.numpy() for each in result.alignments]
        return seconds, np.linalg.inv(affine) @ matrices @ affine
    world = np.moveaxis(np.indices(template.size), 0, -1) @ affine[:-1, :-1].T + affine[:-1, -1]
    found = np.array([each.to_moving(world).numpy() for each in result.alignments])
    return seconds, (found - affine[:-1, -1]) @ np.linalg.inv(affine[:-1, :-1]).T


def main(tool: str, option: str, folder: str, output: str) -> None:
    with tempfile.TemporaryDirectory() as tempfile.tempdir:  # ANTs leaves its files behind.
        seconds, result = globals()[tool](Path(folder), option)
    np.savez(output, seconds=seconds, result=result)


if __name__ == "__main__":
    main(*sys.argv[1:])
