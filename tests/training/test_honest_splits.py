"""Splits without leakage: duplicates, groups, the checkpoint's record, and separate roots."""

import itertools
import logging
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

from stn import InputError
from stn.training import DataModule, compose, evaluate
from tests import inspection, runs
from tests.images import CLASSES, clean_folder, drawing, images_of

BASE = [*runs.SMALL_MODEL, *runs.QUIET, "trainer.max_epochs=1"]


def train(folder, root, *options):
    return runs.run(folder, *runs.image_folder_overrides(root), *options, base=BASE)


def scored(run, *options):
    overrides = [f"checkpoint={run}", "trainer.accelerator=cpu", "mistakes=0", *options]
    report = run.parent / f"report{len(list(run.parent.iterdir()))}"
    return evaluate(compose([*overrides, f"output_dir={report}"], command="eval"))


def splits_of(run):
    return {row["sample"].removeprefix("'"): row["split"] for row in runs.rows(run / "splits.csv")}


def data(root, *options):
    return DataModule(compose([*runs.image_folder_overrides(root), *options])["data"]).data


@pytest.fixture
def tracks(tmp_path):
    """Each class has eight objects, and each object has five nearly identical frames."""
    random = np.random.RandomState(0)
    for label in range(3):
        (folder := tmp_path / "tracks" / f"{label:05d}").mkdir(parents=True)
        for track in range(8):
            thing = random.randint(0, 250, (16, 16, 3))
            for frame in range(5):
                pixels = thing + random.randint(0, 5, thing.shape)
                Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{track}_{frame}.png")
    return tmp_path / "tracks"


@pytest.mark.parametrize("options", [[], [r"data.group=\d+/\d+"]], ids=["unnamed", "named"])
def test_frames_stay_together(tracks, options):
    found = data(tracks, *options)
    rows = [(i, split) for split, indices in found.splits.items() for i in indices.tolist()]
    pairs = {(found.collection.name(i).split("_")[0], split) for i, split in rows}
    assert len(rows) == 120 and len(pairs) == 24
    assert {split for _, split in pairs} == {"train", "val", "test"}


def test_identical_files_share_a_split(tmp_path):
    root = clean_folder(tmp_path, 40)
    for path in sorted(root.rglob("*.png"))[::3]:
        shutil.copy(path, path.with_name(f"{path.stem} - Copy.png"))
    found = data(root)
    names = [
        {found.collection.name(i).replace(" - Copy", "") for i in indices}
        for indices in found.splits.values()
    ]
    assert sum(map(len, names)) == 120 and 16 <= len(found.splits["test"]) <= 17


def test_test_samples_that_were_trained_on_are_left_out_and_counted(tmp_path):
    clean_folder(tmp_path / "set/train", 10)
    clean_folder(tmp_path / "set/test", 14)  # The first ten are also in the training folder.
    options = ["data.val_size=3"]
    summary, splits = (
        train(tmp_path / "run", tmp_path / "set", *options),
        splits_of(tmp_path / "run"),
    )
    trained = {name.removeprefix("train") for name, split in splits.items() if split == "train"}
    tested = {name.removeprefix("test") for name, split in splits.items() if split == "test"}
    assert not trained & tested
    for result in (summary, scored(tmp_path / "run")):
        assert (result["test_samples"], result["left_out_samples"]) == (15, 27)
    assert len(data(tmp_path / "set", "data.copies=none").splits["test"]) == 42


def test_given_splits_lose_the_samples_that_share_a_named_group(tmp_path):
    clean_folder(tmp_path / "train", 6)
    clean_folder(tmp_path / "val", 8, size=(25, 25))
    clean_folder(tmp_path / "test", 10, size=(26, 26))
    splits = data(tmp_path, r"data.group=(\d+)\.png").splits
    assert [len(splits[split]) for split in ("val", "test")] == [6, 12]


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """A run on images that differ in their coarse shapes, as photographs do."""
    root, random = tmp_path_factory.mktemp("first"), np.random.RandomState(0)
    for i in range(72):
        (folder := root / ("photos" if i < 60 else "more") / "abc"[i % 3]).mkdir(
            parents=True, exist_ok=True
        )
        coarse = Image.fromarray(random.randint(0, 256, (6, 6), np.uint8))
        coarse.resize((32, 32), Image.Resampling.BICUBIC).save(folder / f"{i}.png")
    train(root / "run", root / "photos")
    return root


@pytest.mark.parametrize(
    "change",
    [
        lambda image, path: image.save(path.with_name(f"x{path.name}"), dpi=(300, 300)),
        lambda image, path: image.transpose(Image.Transpose.ROTATE_90).save(path),
        lambda image, path: image.resize((40, 40)).save(path.with_suffix(".jpg"), quality=85),
    ],
    ids=["same pixels", "same names", "neither"],
)
def test_samples_are_recognized_after_their_files_are_edited_or_renamed(
    first_run, tmp_path, change
):
    for path in (first_run / "photos").rglob("*.png"):
        (folder := tmp_path / path.parent.name).mkdir(exist_ok=True)
        change(Image.open(path), folder / path.name)
    report = scored(first_run / "run", f"data.root={tmp_path}", "mistakes=99")
    held_out = [
        Path(name).stem for name, split in splits_of(first_run / "run").items() if split == "test"
    ]
    wrong = {
        Path(row["sample"]).stem.lstrip("x")
        for row in runs.rows(Path(report["output_dir"], "mistakes.csv"))
    }
    assert report["test_samples"] == 6 and wrong and wrong <= set(held_out)


def test_fine_tuning_holds_out_nothing_that_any_earlier_run_trained_on(first_run, tmp_path):
    def names(run, *splits):
        return {name for name, split in splits_of(run).items() if split in splits}

    train(tmp_path / "second", first_run / "more", f"init={first_run}/run")
    for part in ("photos", "more"):
        shutil.copytree(first_run / part, tmp_path / "all", dirs_exist_ok=True)
    train(tmp_path / "third", tmp_path / "all", f"init={tmp_path}/second", "data.split_seed=5")
    seen = names(first_run / "run", "train") | names(tmp_path / "second", "train")
    assert not seen & names(tmp_path / "third", "val", "test")
    assert names(first_run / "run", "test") < names(tmp_path / "third", "test")


def test_groups_from_a_column_and_from_an_array(tmp_path, tracks):
    names = sorted(path.relative_to(tracks).as_posix() for path in tracks.rglob("*.png"))
    lines = [f"{name},{name[4]},{'Pp'[i % 2]}{name[6]}" for i, name in enumerate(names)]
    (tracks / "list.csv").write_text("\n".join(["file,kind,Patient ID", *lines]))
    patients = np.array([int(name[6]) for name in names])
    np.savez(tmp_path / "a.npz", x=np.zeros((120, 8, 8)), y=np.arange(120) // 40, who=patients)
    for root, column in ((tracks / "list.csv", "patient id"), (tmp_path / "a.npz", "who")):
        splits = data(root, f"data.group_column={column}").splits
        sets = [set(patients[splits[split]]) for split in ("train", "val", "test")]
        assert sum(map(len, sets)) == 8 and all(sets)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("data.group=(", "not a regular expression"),
        ("data.group=00001/\\d", "doesn't match 80 of the paths"),
        ("data.group=^\\d+", "no group can go to the test split"),
        ("data.group_column=who", "can be grouped only by data.group"),
        ("data.image_dir=.", "is for a CSV file"),
        ("data.test_root=nowhere", "data.test_root=.*nowhere does not exist"),
    ],
)
def test_invalid_settings_get_a_clear_error(tracks, option, message):
    with pytest.raises(InputError, match=message):
        data(tracks, option)


def test_eval_uses_the_record_after_files_change(tmp_path, caplog):
    root, run = clean_folder(tmp_path / "photos", 20), tmp_path / "run"
    summary, splits = train(run, root), splits_of(run)
    assert scored(run, "data.split_seed=1")["test_loss"] == pytest.approx(summary["test_loss"])

    trained = next(name for name, split in splits.items() if split == "train")
    tested = [name for name, split in splits.items() if split == "test"]
    (root / trained).rename(root / CLASSES[2] / "moved.png")
    (root / tested[0]).rename((root / tested[0]).with_name("renamed.png"))
    Image.fromarray(drawing(1, 77777)).save(root / CLASSES[1] / "new.png")
    after = scored(run)
    assert after["test_samples"] == 6 and after["test_loss"] == pytest.approx(summary["test_loss"])
    assert "is taken from the checkpoint's record" in caplog.text

    (root / tested[-1]).rename(root / CLASSES[0] / "relabelled.png")
    assert [row["samples"] for row in scored(run)["per_class"]] == [3, 2, 1]
    assert scored(run, "split=all")["test_samples"] == 61
    assert "trained on 48 of these samples, so the scores are too optimistic" in caplog.text
    with pytest.raises(InputError, match="have changed"):
        runs.resume(run, "trainer.max_epochs=2")


def test_new_data_loses_the_images_that_were_trained_on(tmp_path, caplog):
    root, run = clean_folder(tmp_path / "photos", 20), tmp_path / "run"
    train(run, root)
    other = clean_folder(tmp_path / "other", 2, size=(25, 25))
    trained = next(name for name, split in splits_of(run).items() if split == "train")
    shutil.copy(root / trained, other / CLASSES[0] / "copy.png")
    assert scored(run, f"data.root={other}")["test_samples"] == 6
    assert scored(run, f"data.test_root={other}")["test_samples"] == 6
    assert "1 samples of the split 'all' were trained on" in caplog.text


def test_other_arrays_with_the_same_labels_are_other_data(tmp_path):
    def save(seed):
        np.savez(
            tmp_path / "a.npz", x=np.random.RandomState(seed).rand(100, 8, 8), y=np.arange(100) % 2
        )

    save(0)
    train(tmp_path / "run", tmp_path / "a.npz")
    assert scored(tmp_path / "run")["test_samples"] == 10
    save(1)
    assert scored(tmp_path / "run")["test_samples"] == 100
    with pytest.raises(InputError, match="have changed"):
        runs.resume(tmp_path / "run", "trainer.max_epochs=2")


@pytest.mark.parametrize("cache_mb", [0, 256])
def test_splits_kept_elsewhere_in_other_layouts(tmp_path, tracks, cache_mb):
    (tmp_path / "images").mkdir()
    pixels = np.stack([drawing(i % 3, i, (16, 16)) for i in range(6)])
    for i, image in enumerate(pixels):
        Image.fromarray(image).save(tmp_path / "images" / f"{i}.ppm")
    rows = [f"{i}.ppm;16;{i % 3}" for i in range(6)]
    (tmp_path / "test.csv").write_text("\n".join(["Filename;Width;ClassId", *rows]))
    np.savez(tmp_path / "val.npz", x=pixels[:4] / 255, y=[2, 2, 1, 0])
    options = [f"data.test_root={tmp_path}/test.csv", f"data.test_image_dir={tmp_path}/images"]
    options += [
        f"data.val_root={tmp_path}/val.npz",
        f"data.cache_mb={cache_mb}",
        "data.num_workers=0",
    ]

    module = data(tracks, *options)
    assert len(module.splits["train"]) == 120
    for split, labels in (("val", [2, 2, 1, 0]), ("test", [0, 1, 2] * 2)):
        assert module.targets[module.splits[split]].tolist() == labels
        mixed = torch.cat([module.splits[split].flip(0), torch.tensor([0])])
        images = images_of(module.collection, mixed)[:-1].flip(0)
        np.testing.assert_allclose(images.movedim(1, -1), pixels[: len(labels)] / 255, atol=1e-6)
    summary = train(tmp_path / "run", tracks, *options)
    assert scored(tmp_path / "run")["test_loss"] == pytest.approx(summary["test_loss"])
    assert scored(tmp_path / "run", f"data.root={tmp_path}/test.csv")["test_samples"] == 6


class RandomlyScaled(torch.utils.data.TensorDataset):
    def __init__(self):
        super().__init__(*runs.own_dataset().tensors)

    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image * torch.rand(()), label


def only_training_is_random():
    return {"train": RandomlyScaled(), "val": runs.own_dataset(), "test": runs.own_dataset()}


def test_random_transforms_must_not_reach_the_scores():
    with pytest.raises(
        InputError, match=r"val and test samples.* data\.augment\. Alternatively, return a dict"
    ):
        DataModule(compose([f"data={__name__}.RandomlyScaled"])["data"]).data.preview(1)
    config = compose([f"data={__name__}.only_training_is_random", "data.cache_mb=99"])["data"]
    collection = DataModule(config).data.collection
    assert not torch.equal(images_of(collection, [0]), images_of(collection, [0]))


def test_the_traffic_sign_walk_through(tmp_path, tracks):
    """Run the GTSRB experiment on a small dataset with GTSRB's layout."""
    root = tmp_path / "GTSRB/Final_Training/Images"
    shutil.copytree(tracks, root)
    shutil.copytree(
        clean_folder(tmp_path / "more") / CLASSES[0], root.parents[1] / "Final_Test/Images"
    )
    rows = [f"{i:05d}.png;24;{i % 3}" for i in range(10)]
    (root.parents[1] / "Final_Test/GT-final_test.csv").write_text(
        "\n".join(["Filename;Width;ClassId", *rows])
    )
    options = [
        "experiment=gtsrb",
        f"data.root={root}",
        "data.batch_size=16",
        "trainer.max_epochs=2",
        "pictures=true",
    ]
    base = [*runs.QUIET, *runs.SMALL_MODEL, *options]
    summary = runs.run(tmp_path / "whole", base=base)
    assert summary["test_samples"] == 10 and (tmp_path / "whole/augmented.png").exists()
    runs.interrupt(tmp_path / "cut", 9, "pictures=false", base=base)
    runs.resume(tmp_path / "cut")
    assert runs.same_weights(tmp_path / "whole", tmp_path / "cut")


def test_evaluation_imports_no_augmentation(tmp_path):
    run = tmp_path / "run"
    train(run, clean_folder(tmp_path / "photos"), "data.augment=[{name: flip}, {name: torch.sin}]")
    content = runs.read(run, "best")
    content["config"]["data"]["augment"][1]["name"] = "no_such_package.Thing"
    torch.save(content, run / "checkpoints/best.ckpt")
    assert scored(run)["test_samples"] == 3


def inspection_photos(root, products, lighting, splits):
    """Save photos from a fixed camera. Each bad part has one small defect at a random position."""
    random = np.random.default_rng(0)
    scenes = [ndimage.gaussian_filter(random.standard_normal((64, 64)), 3) for _ in range(products)]
    for split, count in splits.items():
        for label, index in itertools.product(("good", "bad"), range(count)):
            scene = scenes[index % products]
            image = (0.5 + 0.12 * scene / scene.std()) * (1 + lighting * random.uniform(-1, 1))
            if label == "bad":
                row, column = random.integers(20, 44, 2)
                image[row : row + 2, column : column + 2] -= 0.3
            image += 0.004 * random.standard_normal(image.shape)
            inspection.save(image, root / split / label / f"{index}.png")
    return root


@pytest.mark.parametrize("lighting", [0, 0.1])
@pytest.mark.parametrize("products", [1, 3])
def test_photos_from_a_fixed_camera_are_all_used(tmp_path, products, lighting):
    given = inspection_photos(tmp_path / "a", products, lighting, {"train": 100, "test": 40})
    assert len(data(given, "data.image_size=64").splits["test"]) == 80
    whole = inspection_photos(tmp_path / "b", products, lighting, {"": 100})
    splits = data(whole, "data.image_size=64").splits
    assert [len(splits[split]) for split in ("train", "val", "test")] == pytest.approx(
        [160, 20, 20], abs=4
    )


def test_new_photos_from_that_camera_are_all_scored(tmp_path):
    root = inspection_photos(tmp_path / "set", 3, 0, {"old": 100, "new": 40})
    train(tmp_path / "run", root / "old", "data.image_size=64", "trainer.max_steps=1")
    assert scored(tmp_path / "run", f"data.root={root}/new")["test_samples"] == 80


def test_a_rare_class_is_tested_and_a_score_without_it_says_so(tmp_path, caplog):
    random = np.random.default_rng(0)
    np.savez(tmp_path / "a.npz", x=random.random((204, 8, 8)), y=np.arange(204) >= 200)
    summary = train(tmp_path / "run", tmp_path / "a.npz")
    assert summary["test_balanced_accuracy"] < 0.9 and "test_classes_left_out" not in summary
    summary = train(tmp_path / "other", tmp_path / "a.npz", "data.min_test_per_class=0")
    assert summary["test_classes_left_out"] == 1
    assert "leave out these classes, which have no sample: True" in caplog.text


def people_by_split(found, people):
    return [{people[i] for i in found.splits[s].tolist()} for s in ("train", "val", "test")]


@pytest.mark.parametrize("heading", ["patient", "Subject ID", "participant_id"])
def test_a_column_of_people_names_the_groups(tmp_path, caplog, heading):
    caplog.set_level(logging.INFO, "stn")
    root = clean_folder(tmp_path / "set", 20)
    names = sorted(path.relative_to(root).as_posix() for path in root.rglob("*.png"))
    people = [index % 10 for index in range(60)]
    lines = [f"{name},{person},{name[0]}x" for name, person in zip(names, people, strict=True)]
    (root / "list.csv").write_text("\n".join([f"path,{heading},diagnosis", *lines]))
    assert sum(map(len, people_by_split(data(root / "list.csv"), people))) == 10
    ungrouped = data(root / "list.csv", "data.group_column=null")
    assert sum(map(len, people_by_split(ungrouped, people))) > 10
    assert "data.group_column" in train(tmp_path / "run", root / "list.csv")["suggested"]
    assert f"the same group: {heading}" in caplog.text


def test_people_are_not_groups_when_they_are_the_labels(tmp_path):
    root = clean_folder(tmp_path, classes=["a", "b"])
    lines = [f"{path},{path.parent.name}" for path in root.rglob("*.png")]
    (root / "list.csv").write_text("\n".join(["path,subject", *lines]))
    assert data(root / "list.csv").task.class_names == ["a", "b"]


def test_bids_names_give_the_groups(tmp_path):
    for index in range(60):
        path = tmp_path / "ab"[index % 2] / f"sub-{index // 6:02}_ses-{index % 6}_photo.png"
        inspection.save(drawing(index % 2, index) / 255, path)
    inspection.save(drawing(0, 99) / 255, tmp_path / "a/phantom.png")
    found = data(tmp_path)
    people = [found.collection.name(index)[2:8] for index in range(61)]
    assert sum(map(len, people_by_split(found, people))) == 11


@pytest.mark.parametrize("separator", [" ", ";", "|"])
def test_cells_that_list_several_labels_are_refused(tmp_path, separator):
    root = clean_folder(tmp_path, 4)
    labels = itertools.cycle(["rust", f"rust{separator}scab", f"scab{separator}rust"])
    lines = [f"{path},{next(labels)}" for path in root.rglob("*.png")]
    (root / "list.csv").write_text("\n".join(["path,label", *lines]))
    with pytest.raises(InputError, match="needs one label per image"):
        data(root / "list.csv")
