"""`task=registration` on scans, and `stn register checkpoint=`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import stn
from stn import InputError
from stn.cli import main
from stn.data import readers
from stn.data.preprocessing import Preprocessing
from stn.registration import Scan, read_scan, register
from stn.training import DataModule, compose, train
from tests.registration import scenes
from tests.runs import QUIET, run, same_weights

SIZE = (40, 32, 1)
# A coronal slice, stored from right to left and from the top down.
AFFINE = np.array([[-1.3, 0, 0, 25], [0, 0, 1, 3], [0, -1.6, 0, 25], [0, 0, 0, 1]])
SMALL = ["model.widths=[8,8]", "model.depth=2", "data.val_size=2", "data.test_size=3"]
SMALL += ["data.copies=none"]  # These subjects are similar enough to count as duplicates.


def subject(seed):
    random, points = np.random.RandomState(seed), scenes.world_points(SIZE, AFFINE)[..., ::2]
    points = points + 2.5 * np.sin(points[..., ::-1] / 6 + random.uniform(0, 7, 2))
    return scenes.anatomy(points) * np.float32(random.uniform(1, 3)), scenes.regions(points)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("subjects")
    for kind, name in enumerate(("scans", "maps")):
        (root / name).mkdir()
        for seed in range(16):
            scenes.save(root / name / f"{seed}.nii.gz", subject(seed)[kind], AFFINE)
    rows = [f"scans/{seed}.nii.gz,maps/{seed}.nii.gz\n" for seed in range(16)]
    (root / "table.csv").write_text("path,labels\n" + "".join(rows))
    return root


def config(root, *overrides):
    return compose(["experiment=scans", f"data.root={root}", *SMALL, *QUIET, *overrides])


@pytest.fixture(scope="module")
def trained(folder):
    short = ["trainer.max_steps=60", "optimizer.lr=0.01", f"output_dir={folder}/run"]
    return train(config(folder / "table.csv", *short))


def test_training_improves_dice_and_reports_folds(trained, folder):
    assert trained["headline"] == "dice"
    assert trained["test_dice"] > trained["test_dice_before"] + 0.05
    assert trained["test_folded"] < 0.002
    assert main(["eval", f"checkpoint={folder}/run", f"output_dir={folder}/eval"]) == 0
    again = json.loads((folder / "eval/summary.json").read_text())
    assert again["test_dice"] == pytest.approx(trained["test_dice"], abs=1e-4)


def test_register_uses_the_network_however_the_scans_are_stored(trained, folder, tmp_path):
    paths = [folder / f"{kind}/{seed}.nii.gz" for kind in ("scans", "maps") for seed in (0, 1)]
    keys = [*map("{}={}".format, ("fixed", "moving", "fixed_labels", "moving_labels"), paths)]
    dice, network = [], f"checkpoint={folder}/run"
    for more in (["transform=affine"], [network], [network, "refine=true"]):
        assert main(["register", *keys, *more, f"output_dir={tmp_path}", "overwrite=true"]) == 0
        dice.append(json.loads((tmp_path / "summary.json").read_text())["dice"]["after"])
    assert dice[0] + 0.02 < dice[1] < dice[2]

    fixed = read_scan(paths[0])
    flip = np.array([[0, 0, -1, SIZE[0] - 1], [1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1]])
    reoriented = Scan(fixed.values.flip(0).permute(1, 2, 0), AFFINE @ flip)
    points = scenes.world_points(SIZE, AFFINE)[8:-8, 8:-8].reshape(-1, 3)
    first, second = (
        register(scan, paths[1], checkpoint=folder / "run").to_moving(points)
        for scan in (fixed, reoriented)
    )
    assert (first - second).norm(dim=-1).mean() < 0.15
    with pytest.raises(InputError, match="trained in 2D"):
        register(*torch.rand(2, 8, 8, 8), checkpoint=folder / "run")
    with pytest.raises(InputError, match="not for registration"):
        register(*paths[:2], checkpoint="st_cnn_mnist_rts")


def test_a_network_sees_scans_upright(tmp_path):
    values = np.arange(24, dtype="i2").reshape(2, 3, 4)  # The axes are in RAS order.
    reorientation = np.array([[0, 0, -1, 1], [1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1]])
    for stored, affine in ((values, np.eye(4)), (values[::-1].transpose(1, 2, 0), reorientation)):
        path = scenes.save(tmp_path / "a.nii", stored, affine, scl_slope=2, scl_inter=1)
        decoded = readers.decode(path, Preprocessing())
        assert decoded.values[0, 0].tolist() == (2 * values.T[::-1, ::-1] + 1).tolist()


def pairs_of(settings, split):
    options = dict(settings["task"])
    data = DataModule(settings["data"], task=stn.tasks.create(options.pop("name"), **options))
    return data, *data.data.preview(100, split)


def test_pairs_are_of_two_subjects_from_one_split(folder):
    maps = [np.flip(subject(seed)[1][..., 0].T, 1).tolist() for seed in range(16)]
    settings, seen = config(folder / "scans", "task.labels=[scans,maps]"), []
    for split in ("train", "val", "test"):
        _, inputs, targets = pairs_of(settings, split)
        subjects = [[maps.index(one.tolist()) for one in pair] for pair in targets]
        assert all(moving != fixed for moving, fixed in subjects)
        for image, seed in zip(inputs.flatten(0, 1), np.ravel(subjects), strict=True):
            own = np.flip(subject(seed)[0][..., 0].T, 1)
            assert np.allclose(image / image.max(), own / own.max(), atol=1e-5)
        seen += set(np.ravel(subjects))
    assert sorted(seen) == list(range(16))


def test_scores_against_a_known_field():
    task, maps = stn.tasks.create("registration"), torch.zeros(1, 2, 6, 8, dtype=torch.int32)
    task._regions = (3, 7, 9)
    maps[0, 0, :, 4:6], maps[0, 1, :, 2:5], maps[0, 0, 0, 0] = 7, 7, 3  # Only one map has 3.
    field = torch.zeros(1, 2, 6, 8)
    field[0, 0] = 2
    scores = task.scores(maps.float(), field, maps)
    assert [float(scores[name]) for name in ("dice", "dice_before", "folded")] == pytest.approx(
        [2 * 2 / 5, 2 * 1 / 5, 0]
    )
    field[0, 1, 3:] = -2 * torch.arange(1.0, 4)[:, None]  # This mirrors 3 rows and collapses 1.
    assert float(task.scores(maps.float(), field, maps)["folded"]) == pytest.approx(4 / 6)


def test_an_atlas_is_every_pairs_fixed_image(folder):
    atlas = [f"task.atlas={folder}/scans/0.nii.gz", f"task.atlas_labels={folder}/maps/0.nii.gz"]
    _, inputs, targets = pairs_of(
        config(folder / "table.csv", *atlas, "data.image_size=16"), "test"
    )
    assert inputs.shape == targets.shape == (3, 2, 16, 16)
    assert (inputs[:, 1] == inputs[0, 1]).all() and (targets[:, 1] == targets[0, 1]).all()


@pytest.mark.slow
def test_volumes_and_images_in_a_folder_for_each_subject(tmp_path):
    for kind in ("volumes", "images"):
        for seed, values in enumerate(np.random.RandomState(0).rand(8, 9, 10, 12)):
            (place := tmp_path / kind / f"subject{seed}").mkdir(parents=True)
            if kind == "volumes":
                scenes.save(place / "t1.nii", values, np.eye(4))
            else:
                Image.fromarray((255 * values[..., :3]).astype("u1")).save(place / "a.png")
        short = ["trainer.max_steps=2", "task.metric=mi", f"output_dir={tmp_path}/{kind}_run"]
        summary = train(config(tmp_path / kind, *short))
        assert (summary["headline"], summary["test_samples"]) == ("error", 3)


def test_unusable_training_data_is_rejected(folder, tmp_path):
    rows = (folder / "table.csv").read_text()
    Path(folder / "wrong.csv").write_text(rows.replace("maps/3.", "scans/3."))
    for name in ("scans", "maps"):
        shutil.copytree(folder / name, tmp_path / "both" / name)
    for root, overrides, message in [
        ("wrong.csv", [], "line 5: .* not a label map"),
        ("table.csv", [f"task.atlas={folder}/scans/0.nii.gz"], "go together"),
        ("table.csv", ["data.distortion=pair"], "single scans"),
        ("table.csv", ["data.val_size=1"], "two scans"),
        (tmp_path / "both", [], "in several folders"),
        ("scans", ["task.labels=[scans,masks]"], "no such file"),
    ]:
        with pytest.raises(InputError, match=message):
            train(config(folder / root, *overrides, f"output_dir={tmp_path}/run"))


def test_the_task_defaults_to_pyramid_and_accepts_the_registration_model():
    assert compose(["task=registration"])["model"]["name"] == "pyramid"
    assert compose(["task=registration", "model=registration"])["model"]["name"] == "registration"


def initial_scores(root, folder, *overrides):
    """Return the scores of a network whose weights are practically at their initial values."""
    short = ["trainer.max_steps=1", "optimizer.lr=1e-12", f"output_dir={folder}"]
    return train(config(root, *short, *overrides))


@pytest.mark.parametrize("metric", ["lncc+mse", "mi"])
def test_nan_voxels_are_left_out_of_the_loss(tmp_path, metric):
    """The scans are equal wherever both have values, so no pair may have any error."""
    for name in ("whole", "holes"):
        (tmp_path / name).mkdir()
    for index in range(12):
        # The same profile in every row, so that leaving out rows changes no statistic.
        values = np.tile(2 + np.sin(np.arange(SIZE[0], dtype="f4"))[:, None, None], (1, SIZE[1], 1))
        scenes.save(tmp_path / f"whole/{index}.nii", values, AFFINE)
        values[:, 2 * index : 2 * index + 6] = np.nan
        scenes.save(tmp_path / f"holes/{index}.nii", values, AFFINE)
    chosen = f"task.metric={metric}"
    whole = initial_scores(tmp_path / "whole", tmp_path / "a", chosen)
    holes = initial_scores(tmp_path / "holes", tmp_path / "b", chosen)
    as_zeros = initial_scores(tmp_path / "holes", tmp_path / "c", chosen, "task.mask_missing=false")
    assert holes["test_loss"] == pytest.approx(whole["test_loss"], abs=0.02)
    assert as_zeros["test_loss"] > whole["test_loss"] + 0.2


def test_data_form_selects_between_a_conflicting_qform_and_sform(tmp_path):
    import nibabel

    (root := tmp_path / "scans").mkdir()
    for seed in range(8):
        image = nibabel.Nifti1Image(subject(seed)[0], None)
        image.set_qform(AFFINE, 1)
        image.set_sform(np.diag([-1, 1, 1, 1]) @ AFFINE, 2)
        image.to_filename(root / f"{seed}.nii")
    with pytest.raises(InputError, match=r"this key is named data\.form"):
        initial_scores(root, tmp_path / "run")
    by_sform, by_qform = (
        pairs_of(config(root, f"data.form={form}"), "test")[1] for form in ("sform", "qform")
    )
    assert torch.equal(by_sform, by_qform.flip(3))
    initial_scores(root, tmp_path / "run", "data.form=sform")
    assert main(["eval", f"checkpoint={tmp_path}/run", f"output_dir={tmp_path}/report"]) == 0


@pytest.mark.parametrize("model", ["registration", "pyramid"])
def test_the_metric_and_the_smoothness_act_on_every_model(tmp_path, model):
    base = [f"model={model}", "model.widths=[4,4]", "data.distortion=pair", "data.limit=16", *QUIET]
    base += ["trainer.max_steps=3", "data.batch_size=8", "task.metric=mi"]
    for weight in (0, 100):
        summary = run(tmp_path / str(weight), f"task.smoothness={weight}", base=base)
    assert not same_weights(tmp_path / "0", tmp_path / "100")
    pairs, _ = DataModule(compose(base)["data"]).data.preview(16, "test")
    moving, fixed = (
        x * x.mean((2, 3), True) / x.square().mean((2, 3), True) for x in pairs.split(1, 1)
    )
    expected = -stn.functional.mutual_information(moving, fixed)
    assert summary["test_error_before"] == pytest.approx(float(expected), rel=1e-3)


@pytest.mark.parametrize(
    ("options", "error", "overlap"),
    [
        ({"metric": "raw_mse", "padding_mode": "zeros"}, 4 * 4 / 16, 2 / 3),
        ({"metric": "raw_mse"}, 4 * 8 / 16, 1 / 2),
        ({"metric": "mse", "padding_mode": ["border", "zeros"]}, 10 * 4 / 16, 2 / 3),
    ],
)
def test_errors_of_a_known_shift(options, error, overlap):
    """The shift moves the two bright rows from 0-1 to 1-2, and the padding fills row 0."""
    pair, field = torch.zeros(1, 2, 4, 4), torch.zeros(1, 2, 4, 4)
    pair[0, 0, :2], pair[0, 1, 1], field[0, 1] = 2, 2, -1
    task = stn.tasks.Registration(**options)
    scores = task.scores(pair, field, torch.zeros(1))
    assert (scores["error"].item(), scores["overlap"].item()) == pytest.approx((error, overlap))
    assert task.loss(pair, field, torch.zeros(1)).item() == pytest.approx(error)


def test_smoothness_weights_the_squared_gradient_of_the_field():
    pair, field = torch.zeros(1, 2, 4, 4), torch.zeros(1, 2, 4, 4)
    field[0, 0] = 3 * torch.arange(4.0)  # One of the two components has a slope of 3.
    task = stn.tasks.Registration(metric="raw_mse", smoothness=0.1)
    assert task.loss(pair, field, torch.zeros(1)).item() == pytest.approx(0.1 * 3**2 / 2)


def test_a_model_with_its_own_loss_is_rejected_although_its_image_has_a_fields_shape():
    model, task = torch.nn.Conv2d(4, 2, 1), stn.tasks.Registration()
    model.loss = model.scores = lambda pairs, aligned: 0
    task.attach(model)
    with pytest.raises(InputError, match="remove them, and return a field"):
        task.mapping_of(model, torch.rand(1, 4, 8, 8))
