import json
import math

import numpy as np
import pytest
import torch
from PIL import Image

import stn
from stn.tasks import Keypoints, Sample
from stn.training import DataModule, compose
from tests.images import save_with_exif_rotation
from tests.pages import CORNERS, page, run_walk_through
from tests.runs import rows

HEADING = "path,left_x,left_y,right_x,right_y"


def write_dots(root, count=8, heading=HEADING):
    """A red dot at the left point and a green one at the right, in files of every orientation."""
    random, lines, truths = np.random.RandomState(0), [heading], []
    for i in range(count):
        height, width = random.randint(60, 90, 2)
        points = np.array([[width, height]]) // 2 + [[-12, 5], [9, -8]] + random.randint(-4, 4, 2)
        pixels = np.zeros((height, width, 3), np.uint8)
        for channel, (x, y) in enumerate(points):
            pixels[y - 2 : y + 3, x - 2 : x + 3, channel] = 255
        exif, name = Image.Exif(), f"{i}.{('png', 'tif', 'webp')[i % 3]}"
        exif[0x0112] = 1 + i % 8
        Image.fromarray(pixels).save(root / name, exif=exif, lossless=True)
        lines.append(",".join([name, *map(str, points.ravel())]))
        truths.append(points)
    (root / "dots.csv").write_text("\n".join(lines))
    return np.array(truths)


def module(root, *overrides, **options):
    source = ["data=csv", f"data.root={root}/dots.csv", "data.image_size=[56,64]"]
    return DataModule(
        compose([*source, *overrides])["data"], task=Keypoints(**{"frame": "stored", **options})
    )


def dots_of(inputs):
    """Return the centroids of the first two channels in pixels, as (N, 2, 2)."""
    y, x = torch.meshgrid([torch.arange(side) for side in inputs.shape[2:]], indexing="ij")
    mass = inputs[:, :2] / inputs[:, :2].sum((2, 3), keepdim=True)
    return torch.stack([(mass * x).sum((2, 3)), (mass * y).sum((2, 3))], dim=2)


def in_pixels(targets):
    return ((targets[..., :2] + 1) * torch.tensor([64, 56]) - 1) / 2


@pytest.mark.parametrize("resize", ["stretch", "pad", "crop"])
@pytest.mark.parametrize("augment", ["null", "[affine,perspective,elastic]", "r"])
def test_points_follow_exif_resizing_and_augmentation(tmp_path, resize, augment):
    write_dots(tmp_path, 24)
    data = module(tmp_path, f"data.resize={resize}", f"data.augment={augment}")
    (batch,) = data.train_dataloader()
    inputs, targets, *_ = data.data.prepare(batch, "cpu", training=True)
    torch.testing.assert_close(in_pixels(targets), dots_of(inputs), atol=0.3, rtol=0)


def test_a_mirror_swaps_the_paired_points(tmp_path):
    write_dots(tmp_path, 24)
    flips = "data.augment=[{name:flip,horizontal:1},{name:flip,horizontal:0,vertical:%d}]"
    with pytest.raises(stn.InputError, match=r"task\.pairs"):
        module(tmp_path, flips % 0)
    for both, order in ((0, [1, 0]), (1, [0, 1])):
        data = module(tmp_path, flips % both, pairs=[["left", 1]])
        inputs, targets, *_ = data.data.prepare(next(iter(data.train_dataloader())), "cpu", True)
        torch.testing.assert_close(in_pixels(targets), dots_of(inputs)[:, order], atol=0.3, rtol=0)


@pytest.mark.parametrize("resize", ["stretch", "pad", "crop"])
def test_predictions_and_errors_are_in_each_files_own_pixels(tmp_path, resize):
    truths = write_dots(tmp_path)
    data = module(tmp_path, f"data.resize={resize}", reference=["left", "right"], threshold=0.1)
    task, targets, samples = (
        data.data.task,
        data.data.targets,
        list(data.data.collection.parts[0].samples),
    )
    inputs = data.data.collection.images / 255
    exact = task.predict(inputs, targets[:, None, :, :2], samples, tmp_path)
    np.testing.assert_allclose(exact, truths.reshape(8, 4), atol=1e-3)

    outputs = targets[:, None, :, :2] + 0.08 * torch.randn(8, 1, 2, 2)
    answers = np.reshape(task.predict(inputs, outputs, samples, tmp_path), (8, 2, 2))
    errors, eyes = np.linalg.norm(answers - truths, axis=2), math.hypot(21, 13)
    scores = task.scores(inputs, outputs, targets)
    metrics = task.metrics({name: each.double().mean(0) for name, each in scores.items()})
    assert metrics["error"] == pytest.approx(errors.mean(), rel=1e-3)
    assert metrics["normalized_error"] == pytest.approx(errors.mean() / eyes, rel=1e-3)
    assert metrics["within"] == pytest.approx((errors <= 0.1 * eyes).mean())


def test_upright_points_are_not_rotated():
    view = stn.geometry.MatrixMapping(torch.eye(2, 3)[None])
    sample = Sample(None, "a", "a", (20, 10), view, orientation=6)
    top_left = torch.tensor([[[[-0.9, -0.95]]]])
    for frame, expected in (("upright", [0, 0]), ("stored", [0, 9])):
        assert Keypoints(frame=frame).predict(None, top_left, [sample], None) == [expected]


def test_missing_points_cost_nothing():
    task, inputs = Keypoints(), torch.zeros(2, 1, 8, 8)
    targets = torch.tensor([[[1.0, 2.0], [math.nan] * 2], [[math.nan] * 2] * 2])
    outputs = torch.randn(2, 4, requires_grad=True)
    loss = task.loss(inputs, outputs, targets)
    loss.backward()
    assert loss == task.loss(inputs[:1], outputs[:1, :2], targets[:1, :1])
    assert outputs.grad.ne(0).tolist() == [[True, True, False, False], [False] * 4]
    assert task.loss(inputs[1:], outputs[1:], targets[1:]) == 0


@pytest.mark.parametrize(
    "change",
    [
        lambda cells: [cells[i] for i in (0, 1, 3, 2, 4)],
        lambda cells: [*cells, "width" if cells[0] == "path" else "70"],
        lambda cells: ["", *"0123", "note"] if cells[0] == "path" else [*cells, "fine"],
    ],
    ids=["all x, then all y", "another number", "numbered, and a remark"],
)
def test_columns_as_people_lay_them_out(tmp_path, change):
    write_dots(tmp_path)
    clean, lines = module(tmp_path).data.targets, (tmp_path / "dots.csv").read_text().splitlines()
    (tmp_path / "dots.csv").write_text("\n".join(";".join(change(x.split(","))) for x in lines))
    assert torch.equal(module(tmp_path).data.targets, clean)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ("1,,3,4", r"line 4: the point \(left_x, left_y\) has only one"),
        ("1,2,3,four", "line 4: 'four' is not a number"),
        ("1,2,3,4000", r"line 4: the point \(right_x, right_y\) lies far outside"),
    ],
)
def test_a_bad_point_is_named_with_its_line(tmp_path, cells, message):
    write_dots(tmp_path)
    lines = (tmp_path / "dots.csv").read_text().splitlines()
    (tmp_path / "dots.csv").write_text("\n".join([*lines[:3], f"2.webp,{cells}", *lines[4:]]))
    with pytest.raises(stn.InputError, match=rf"dots\.csv, {message}"):
        module(tmp_path)


def rewrite(root, heading, row):
    """Rewrite dots.csv with `row(name, image, points)` per line. Return the original targets."""
    lines, truths = [heading], write_dots(root)
    for line, points in zip((root / "dots.csv").read_text().splitlines()[1:], truths, strict=True):
        name = line.split(",")[0]
        with Image.open(root / name) as image:
            lines.append(",".join(map(str, row(name, image, points))))
    clean = module(root).data.targets
    (root / "dots.csv").write_text("\n".join(lines))
    return clean


@pytest.mark.parametrize(
    ("heading", "shown", "hidden"),
    [
        (HEADING, [], [0, 0]),
        (HEADING, [], [-1, -1]),
        ("path,left_x,left_y,left_v,right_x,right_y,right_v", [2], [0, 0, 0]),
        ("path,x1,y1,visible1,x2,y2,visible2", [1], [5, 5, 0]),
        ("path,0,1,2,3,4,5", [2], [0, 0, 0]),
    ],
)
def test_hidden_points_are_missing(tmp_path, heading, shown, hidden):
    def row(name, _, points):
        return [name, *points[0], *shown, *(hidden if name[0] in "15" else [*points[1], *shown])]

    expected = rewrite(tmp_path, heading, row)
    expected[[1, 5], 1, :2] = math.nan
    torch.testing.assert_close(module(tmp_path).data.targets, expected, equal_nan=True)
    assert not module(tmp_path, missing=[]).data.targets.isnan().any()


@pytest.mark.parametrize("individuals", ["", "individuals,,,m,m,m,m\n"])
def test_deeplabcuts_table(tmp_path, individuals):
    heading = f"scorer,,,a,a,a,a\n{individuals}bodyparts,,,left,left,right,right\ncoords,,,x,y,x,y"
    clean = rewrite(
        tmp_path, heading, lambda n, _, points: ["labeled-data", "v", n, *points.ravel()]
    )
    data = module(tmp_path)
    assert torch.equal(data.data.targets, clean) and data.data.task.columns[2].endswith("right_x")


def test_fractional_coordinates_are_recognized_even_if_one_exceeds_1(tmp_path):
    fractions = np.random.RandomState(0).rand(9, 3, 2)
    fractions[0, 0, 0] = 1.02
    np.savez(tmp_path / "a.npz", x=np.zeros((9, 8, 16), np.uint8), y=fractions)
    data = DataModule(
        compose(["data=arrays", f"data.root={tmp_path}/a.npz"])["data"], task=Keypoints()
    )
    np.testing.assert_allclose(data.data.targets[..., :2], 2 * fractions - 1, atol=1e-6)
    samples = list(data.data.collection.parts[0].samples)
    answers = data.data.task.predict(None, data.data.targets[:, None, :, :2], samples, None)
    np.testing.assert_allclose(answers, fractions.reshape(9, 6), atol=1e-5)


@pytest.mark.parametrize(
    ("point", "frame", "expected"),
    [((9, 34), "upright", [-0.05, 0.725]), ((34, 10), "stored", [-0.05, 0.725]), ((9, 9), None, 0)],
)
def test_the_frame_is_the_one_that_the_points_fit(tmp_path, point, frame, expected):
    lines = ["path,x,y"]
    for i in range(6):
        image = Image.fromarray(np.random.RandomState(i).randint(0, 256, (40, 20), np.uint8))
        save_with_exif_rotation(image, tmp_path / f"{i}.png")
        lines.append(f"{i}.png,{point[0]},{point[1]}")
    (tmp_path / "dots.csv").write_text("\n".join(lines))
    if frame is None:
        with pytest.raises(stn.InputError, match=r"set task\.frame"):
            module(tmp_path, frame=None)
    else:
        data = module(tmp_path, frame=None)
        assert (data.data.task.frame, data.data.targets[0, 0, :2].tolist()) == (
            frame,
            pytest.approx(expected),
        )


def test_a_column_without_its_x_or_y_partner_is_named(tmp_path):
    write_dots(tmp_path, heading="path,left_x,left_y,right_x,rihgt_y")
    with pytest.raises(stn.InputError, match="no matching x or y column: right_x, rihgt_y"):
        module(tmp_path)


def test_arrays_and_bad_settings(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.zeros((9, 8, 16), np.uint8), y=np.full((9, 3, 2), 3.5))
    config = compose(["data=arrays", f"data.root={tmp_path}/a.npz"])["data"]
    assert DataModule(config, task=Keypoints()).data.targets[0, 0].tolist() == [-0.5, 0, 8, 4]
    with pytest.raises(stn.InputError, match=r"unknown point in task\.pairs 'nose'"):
        DataModule(config, task=Keypoints(pairs=[[0, "nose"]]))
    with pytest.raises(stn.InputError, match="twice"):
        DataModule(config, task=Keypoints(pairs=[[0, 1], [1, 2]]))


@pytest.mark.slow
def test_the_walk_through_flattens_pages(tmp_path, monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    lines = ["path," + ",".join(f"{name}_{axis}" for name in CORNERS for axis in "xy")]
    for folder in ("pages", "new_photos"):
        (tmp_path / folder).mkdir()
    for i in range(200):
        image, corners = page(i)
        image.save(f"pages/{i}.png")
        lines.append(",".join([f"{i}.png", *map(str, corners.ravel())]))
    (tmp_path / "pages/corners.csv").write_text("\n".join(lines))
    image, corners = page(1000, (240, 200))
    image.save("new_photos/new.png")
    small = ["model.widths=[4]", "model.localizer_widths=[8,16]", "model.glimpse_size=8"]
    small += ["data.image_size=24", "trainer.max_epochs=10", "data.batch_size=16"]
    run_walk_through("keypoints.md", *small, "trainer.check_val_every_n_epoch=10")

    summary = json.loads((tmp_path / "scanner/report/summary.json").read_text())
    assert summary["test_error"] < 0.6 * summary["test_mean_shape_error"]
    (row,) = rows("corners.csv")
    answer = np.array([float(row[f"{name}_{axis}"]) for name in CORNERS for axis in "xy"])
    assert np.abs(answer - corners.ravel()).mean() < 12
    flat = np.array(Image.open("flat/new.png.2.png"))
    assert flat.shape == (594, 420) and flat.mean() > 200

    images = np.float32(image.resize((24, 24), Image.Resampling.BILINEAR))[None, None] / 255
    (points,) = onnxruntime.InferenceSession("scanner.onnx").run(["points"], {"images": images})
    np.testing.assert_allclose((((points + 1) * [240, 200] - 1) / 2).ravel(), answer, atol=0.05)
