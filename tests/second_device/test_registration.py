"""Registration on a simulated GPU."""

import nibabel
import numpy as np
import pytest
import tifffile
import torch

from stn.cli import main
from stn.registration import load_alignments, register
from tests.cuda import test_registration as on_gpu
from tests.cuda.test_registration import blobs, deformed, shifted, voxel_centers


@pytest.mark.parametrize(
    ("size", "transform", "motion", "tolerance"),
    [
        ((48, 52), "deformable", deformed, 0.5),
        ((44, 48, 46), "deformable", deformed, 0.5),
        ((44, 48, 46), "rigid", shifted, 0.1),
    ],
)
def test_the_motion_is_recovered(simulated, size, transform, motion, tolerance):
    check = on_gpu.test_the_motion_is_recovered_on_the_device
    check(simulated.device, size, transform, motion, tolerance)


def test_masks_landmarks_and_labels(simulated):
    points = voxel_centers((48, 52)).float()
    fixed, moving = (blobs(x).to(simulated.device) for x in (deformed(points), points))
    marks = points[12::12, 12::12].flatten(0, 1)
    landmarks = {"fixed_points": marks, "moving_points": deformed(marks)}
    landmarks = {key: value.to(simulated.device) for key, value in landmarks.items()}
    alignment = register(fixed, moving, fixed_mask=fixed > 0.01, **landmarks)
    scores = alignment.evaluate(fixed_labels=(fixed > 1).byte(), moving_labels=(moving > 1).byte())
    assert scores["dice"]["after"] > 0.9
    assert alignment.inverse().apply(fixed).values.device == simulated.device


def test_the_commands(simulated, tmp_path):
    points = voxel_centers((48, 52)).float()
    fixed, moving = blobs(deformed(points)).numpy(), blobs(points).numpy()
    for name, values in (("fixed", fixed), ("moving", moving)):
        nibabel.save(nibabel.Nifti1Image(values.astype(float), np.eye(4)), tmp_path / f"{name}.nii")
    files = [f"{name}={tmp_path / name}.nii" for name in ("fixed", "moving")]
    assert (
        main(["register", *files, f"output_dir={tmp_path}/out", f"device={simulated.device}"]) == 0
    )
    options = [f"input={tmp_path}/moving.nii", f"output={tmp_path}/warped.nii"]
    assert main(["apply", f"alignment={tmp_path}/out", *options]) == 0
    warped = nibabel.load(tmp_path / "warped.nii").get_fdata()
    assert np.abs(warped - fixed).mean() < 0.5 * np.abs(moving - fixed).mean()


def test_the_align_command(simulated, tmp_path):
    points, shifts = voxel_centers((40, 44)).float().numpy(), [(0, 0), (2, -1), (-1, 1.5)]
    stack = np.stack([blobs(torch.tensor(points - shift).float()).numpy() for shift in shifts])
    tifffile.imwrite(tmp_path / "stack.tif", stack, imagej=True, metadata={"axes": "TYX"})
    files = [f"input={tmp_path}/stack.tif", f"output_dir={tmp_path}/out"]
    assert main(["align", *files, f"device={simulated.device}", "progress=false"]) == 0
    found = np.array([x.to_moving([[22.0, 20.0]])[0] for x in load_alignments(tmp_path / "out")])
    assert np.abs(found - found[0] - shifts).max() < 0.1
    steady = tifffile.imread(tmp_path / "out/aligned.tif")[:, 4:-4, 4:-4]
    assert steady.std(0).mean() < 0.2 * stack[:, 4:-4, 4:-4].std(0).mean()
