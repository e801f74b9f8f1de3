import numpy as np
import pytest
import torch
from PIL import Image

import stn
from stn.training import DataModule, compose, evaluate, predict
from tests.runs import QUIET, SMALL_MODEL, read, rows, run

BASE = [*SMALL_MODEL, *QUIET, "model.dropout=0", "data.batch_size=16", "optimizer.lr=0.02"]


def squares(count=160):
    """Return images of a square, and its position and brightness in very different units."""
    random = np.random.RandomState(0)
    left, gray = random.randint(0, 12, count), random.randint(60, 256, count)
    images = np.zeros((count, 16, 16), np.uint8)
    for image, x, value in zip(images, left, gray, strict=True):
        image[6:10, x : x + 4] = value
    return images, np.stack([1e6 + 1000.0 * left, -gray / 1e5], 1)


def as_dataset():
    images, targets = squares()
    return list(zip(images, torch.from_numpy(targets), strict=True))


def write_table(folder, count=160):
    images, targets = squares(count)
    lines = ["file,notes,x $^,=gray"]
    for i, (image, (x, gray)) in enumerate(zip(images, targets.tolist(), strict=True)):
        Image.fromarray(image).save(folder / f"{i:03}.png")
        lines.append(f"{i:03}.png,none,{x},{gray}")
    (folder / "list.csv").write_text("\n".join(lines))
    return ["data=csv", f"data.root={folder}/list.csv"]


COLUMNS = ["task=regression", "data.target_columns=['x $^','=gray']"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("regression")
    return folder, run(folder / "run", *write_table(folder), *COLUMNS, base=BASE)


def test_it_learns_and_reports_in_the_users_units(trained, tmp_path):
    folder, summary = trained
    overrides = [f"checkpoint={folder}/run", f"output_dir={tmp_path}"]
    report = evaluate(compose(overrides, command="eval"))
    tested = [int(row["sample"][:3]) for row in rows(tmp_path / "predictions.csv")]
    images, true = (each[tested] for each in squares())
    predicted = (
        stn.load(folder / "run")(torch.from_numpy(images)[:, None] / 255).detach().double().numpy()
    )
    expected = {
        "mae": np.abs(predicted - true).mean(0),
        "rmse": np.sqrt(np.square(predicted - true).mean(0)),
        "r2": 1 - np.square(predicted - true).mean(0) / true.var(0),
    }
    assert expected["r2"].min() > 0.8
    for kind, values in expected.items():
        assert summary[f"test_{kind}"] == pytest.approx(values.mean(), rel=1e-3)
        assert summary[f"test_{kind}/=gray"] == pytest.approx(values[1], rel=1e-3)
        assert [row[kind] for row in report["per_column"]] == pytest.approx(values, rel=1e-3)
    assert np.asarray(Image.open(tmp_path / "predicted.png").convert("L")).std() > 0

    predict(
        compose(
            [f"checkpoint={folder}/run", f"input={folder}", f"output={tmp_path}/p.csv"],
            command="predict",
        )
    )
    table = rows(tmp_path / "p.csv")
    written = [[float(table[i][column]) for column in ("x $^", "'=gray")] for i in tested]
    np.testing.assert_allclose(written, predicted, rtol=1e-5)


def test_the_scaling_comes_from_the_training_split_alone(trained):
    checkpoint = read(trained[0] / "run")
    train = DataModule(checkpoint["config"]["data"], task=stn.tasks.Regression()).data.splits[
        "train"
    ]
    known = squares()[1][train]
    assert checkpoint["task_state"]["offset"] == pytest.approx(known.mean(0), rel=1e-12)
    assert checkpoint["task_state"]["scale"] == pytest.approx(known.std(0), rel=1e-9)


@pytest.mark.parametrize("source", ["array", "held data set", "streamed data set"])
def test_arrays_and_data_sets_give_the_tables_result(trained, tmp_path, source):
    np.savez(tmp_path / "set.npz", **dict(zip("xy", squares(), strict=True)))
    data = {
        "array": ["data=arrays", f"data.root={tmp_path}/set.npz"],
        "held data set": [f"data={__name__}.as_dataset", "data.cache_mb=9"],
        "streamed data set": [f"data={__name__}.as_dataset", "data.num_workers=0"],
    }
    summary = run(tmp_path / "run", *data[source], *COLUMNS, base=BASE)
    assert summary["test_mae"] == pytest.approx(trained[1]["test_mae"], rel=1e-6)


def test_new_data_may_order_its_columns_otherwise(trained, tmp_path):
    folder, summary = trained
    overrides = [f"checkpoint={folder}/run", f"output_dir={tmp_path}", "mistakes=0"]
    overrides.append("overwrite=true")
    for more in (
        ["data.target_columns=['=gray','x $^']"],
        ["data=csv", f"data.root={folder}/list.csv"],
    ):
        report = evaluate(compose([*overrides, *more], command="eval"))
        assert report["test_mae"] == pytest.approx(summary["test_mae"])


def test_another_files_columns_are_matched_by_name(tmp_path):
    data = write_table(tmp_path, 10)
    Image.new("L", (16, 16)).save(tmp_path / "new.png")
    options = [*data, "data.target_columns=all", f"data.test_root={tmp_path}/test.csv"]
    (tmp_path / "list.csv").write_text(
        "path,length,weight\n" + "".join(f"{i:03}.png,{i},9\n" for i in range(10))
    )
    (tmp_path / "test.csv").write_text("path,Weight,Length\nnew.png,70,3")
    module = DataModule(compose(options)["data"], task=stn.tasks.Regression())
    assert module.data.targets[-1].tolist() == [3, 70]
    (tmp_path / "test.csv").write_text("path,mass,size\nnew.png,70,3")
    with pytest.raises(stn.InputError, match="trained on the columns length, weight"):
        DataModule(compose(options)["data"], task=stn.tasks.Regression())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (['data.label_column="=gray"'], "task=regression"),
        (COLUMNS[1:], "task=regression"),
        (["task=regression"], "data.target_columns"),
        (["task=regression", "data.target_columns=[grau]"], "did you mean '=gray'"),
        (["task=regression", "data.target_columns=notes"], "line 2: 'none' is not a number"),
        ([*COLUMNS, "data.distortion=addition"], "can't follow"),
        ([*COLUMNS, "task.loss=l3"], "Unknown loss"),
    ],
)
def test_mistakes_are_named(tmp_path, overrides, message):
    with pytest.raises(stn.InputError, match=message):
        run(tmp_path / "run", *write_table(tmp_path, 20), *overrides, base=BASE)


def test_a_missing_number_is_named(tmp_path):
    data = write_table(tmp_path, 20)
    with open(tmp_path / "list.csv", "a") as file:
        file.write("\ncopy.png,,3,")
    (tmp_path / "copy.png").write_bytes((tmp_path / "000.png").read_bytes())
    with pytest.raises(stn.InputError, match="line 22: '=gray' is missing"):
        run(tmp_path / "run", *data, *COLUMNS, base=BASE)


def test_a_few_decimal_labels_with_many_samples_stay_classes(tmp_path):
    data = write_table(tmp_path, 20)
    (tmp_path / "list.csv").write_text("".join(f"{i:03}.png,{1.5 + i % 2}\n" for i in range(20)))
    run(tmp_path / "run", *data, "trainer.max_steps=1", base=BASE)
    assert stn.load(tmp_path / "run").class_names == ["1.5", "2.5"]
