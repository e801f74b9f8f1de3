"""The clustering task and its model, on drawn shapes whose classes and poses are known."""

import itertools
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import stn
from stn import InputError
from stn.tasks._matching import matched_total, normalized_mutual_information
from stn.training import compose, evaluate, predict
from tests.pages import run_walk_through
from tests.runs import QUIET, interrupt, read, resume, rows, run, same_weights

# The two bars differ only in color.
SHAPES = {"green bar": (0.2, 1, 0.2), "red bar": (1, 0.2, 0.2), "ring": (1, 1, 1)}
SMALL = [*QUIET, "model=prototypes", "model.localizer_widths=[32]", "data=image_folder"]
SMALL += ["data.batch_size=16", "data.copies=none"]


def drawing(name, random, jitter=6):
    """Draw a shape at a random place, with a random brightness and contrast."""
    mask = Image.new("L", (64, 64))
    x, y = 32 + random.uniform(-jitter, jitter, 2)
    if name == "ring":
        ImageDraw.Draw(mask).ellipse((x - 17, y - 17, x + 17, y + 17), outline=255, width=8)
    else:
        ImageDraw.Draw(mask).rectangle((x - 6, y - 16, x + 6, y + 16), fill=255)
    pixels = np.array(mask.reduce(4))[..., None] * np.array(SHAPES[name])
    return Image.fromarray((random.uniform(0, 90) + random.uniform(0.2, 0.6) * pixels).astype("u1"))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Return a folder with the same images in `labeled` and in `plain`, and with `examples`."""
    root, random = tmp_path_factory.mktemp("shapes"), np.random.RandomState(0)
    for folder in ("plain", "examples", *(f"labeled/{name}" for name in SHAPES)):
        (root / folder).mkdir(parents=True)
    for name in SHAPES:
        drawing(name, random, jitter=2).save(root / f"examples/{name}.png")
        for number in range(30):
            image = drawing(name, random)
            image.save(root / f"labeled/{name}/{number:02d}.png")
            image.save(root / f"plain/{name}_{number:02d}.png")
    return root


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    settings = [f"data.root={data}/plain", "model.count=3", "trainer.max_steps=300"]
    return folder, run(folder, *settings, "pictures=true", base=SMALL)


def predicted(checkpoint, images, *settings):
    return predict(
        compose([f"checkpoint={checkpoint}", f"input={images}", *settings], command="predict")
    )


def center_of(image):
    """Return the centroid (y, x) of what is brighter than the background, in pixels."""
    gray = np.array(image, float).sum(2)
    ink = (gray - (gray.min() + gray.max()) / 2).clip(0)
    return (np.indices(ink.shape) * ink).sum((1, 2)) / ink.sum()


def test_a_plain_folder_is_sorted_by_shape_and_color_but_not_by_brightness(data, trained):
    folder, summary = trained
    found = predicted(folder, data / "plain")
    pairs = {(path.rpartition("/")[2].partition("_")[0], cluster) for path, cluster, _ in found}
    assert sorted(cluster for _, cluster in pairs) == ["0", "1", "2"]
    assert "test_accuracy" not in summary and sum(summary["test_cluster_sizes"].values()) == 9
    assert (folder / "prototypes.png").exists()


def test_the_prototypes_are_centered_and_the_saved_images_are_aligned(data, trained, tmp_path):
    predicted(trained[0], data / "plain", f"straightened={tmp_path}")
    before, after = (
        np.array([center_of(Image.open(path)) for path in sorted(folder.iterdir())]).reshape(
            3, -1, 2
        )
        for folder in (data / "plain", tmp_path)
    )
    assert after.std(1).max() < 0.3 < 0.7 < before.std(1).min()

    files = sorted((data / "plain").iterdir())
    images = torch.tensor(np.stack([Image.open(path) for path in files])).movedim(3, 1) / 255
    with torch.no_grad(), stn.nn.record(model := stn.load(trained[0])) as steps:
        model(images)
    mean_grids = steps[0].mapping.grid(16).unflatten(0, (3, -1)).mean(1)
    identity = torch.nn.functional.affine_grid(torch.eye(2, 3)[None], [1, 1, 16, 16], False)
    assert 8 * (mean_grids - identity).abs().max() < 0.5  # pixels


def test_eval_scores_new_labels_and_lists_every_sample(data, trained, tmp_path):
    settings = [f"checkpoint={trained[0]}", f"data.root={data}/labeled", f"output_dir={tmp_path}"]
    report = evaluate(compose([*settings, "split=all"], command="eval"))
    assert report["test_accuracy"] == pytest.approx(1) and report["test_nmi"] == pytest.approx(1)
    assert report["test_smallest_cluster"] == pytest.approx(1 / 3)
    assert len(rows(tmp_path / "clusters.csv")) == 90 and (tmp_path / "prototypes.png").exists()


def test_labels_change_neither_the_splits_nor_the_weights(data, tmp_path):
    for name in ("plain", "labeled"):
        run(tmp_path / name, f"data.root={data}/{name}", "trainer.max_steps=10", base=SMALL)
    assert same_weights(tmp_path / "plain", tmp_path / "labeled", "best")


@pytest.mark.slow
def test_examples_name_the_clusters_and_are_not_needed_later(data, tmp_path):
    examples = shutil.copytree(data / "examples", tmp_path / "it's, mine")
    settings = [f"data.root={data}/labeled", f"task.examples={examples}", "trainer.max_steps=100"]
    interrupt(tmp_path / "run", 10, *settings, base=SMALL)
    shutil.rmtree(examples)
    assert resume(tmp_path / "run")["test_accuracy"] == pytest.approx(1)
    for path, first, nearest, second, further in predicted(
        tmp_path / "run", data / "plain", "top_k=2"
    ):
        assert f"/{first}_" in path and second != first and nearest <= further


@pytest.mark.slow
def test_a_run_resumes_exactly_across_pruning_and_splitting(data, tmp_path):
    settings = [f"data.root={data}/plain", "model.count=5", "trainer.max_steps=300"]
    run(tmp_path / "whole", *settings, base=SMALL)
    interrupt(tmp_path / "cut", 98, *settings, base=SMALL)
    assert 5 < read(tmp_path / "cut")["state_dict"]["alive"] < 10
    resume(tmp_path / "cut")
    assert same_weights(tmp_path / "whole", tmp_path / "cut")


def test_an_unused_prototype_is_replaced_by_a_copy_of_the_most_used_one():
    torch.manual_seed(0)
    model = stn.models.create("prototypes", 1, 12, count=3, spares=0, localizer_widths=[4])
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.rand(8, 1, 12, 12)).min(1).values.sum().backward()
    optimizer.step()
    model.usage.copy_(torch.tensor([0.3, 0.0, 0.7]))
    model.reorganize(50, 1000, optimizer)
    distances = model.eval()(torch.rand(4, 1, 12, 12))
    torch.testing.assert_close(distances[:, 1], distances[:, 2])
    assert not torch.allclose(distances[:, 0], distances[:, 2])
    assert model.usage.tolist() == pytest.approx([0.3, 0.35, 0.35])


@pytest.mark.parametrize("local_contrast", [None, 0.2])
def test_brightness_and_contrast_do_not_change_the_distances(local_contrast):
    torch.manual_seed(0)
    model = stn.models.create("prototypes", 3, (12, 20), local_contrast=local_contrast).eval()
    images = torch.rand(4, 3, 12, 20)
    tinted = 0.2 * images + torch.tensor([0.7, 0.1, 0.4]).view(3, 1, 1)
    torch.testing.assert_close(model(tinted), model(images), atol=1e-3, rtol=0)
    blank = model(torch.full_like(images, 0.7))
    torch.testing.assert_close(blank, torch.ones_like(blank), atol=0.01, rtol=0)


def test_the_distance_is_one_minus_the_correlation():
    torch.manual_seed(0)
    model = stn.models.create("prototypes", 1, 9, count=2, focus=None, local_contrast=None).eval()
    images = torch.rand(3, 1, 9, 9)
    correlations = np.corrcoef(images.flatten(1), model.prototypes.flatten(1))[:3, 3:]
    np.testing.assert_allclose(model(images).detach(), 1 - correlations, atol=1e-4)


def test_the_matching_is_the_best_of_all_permutations():
    random = np.random.RandomState(0)
    for _ in range(100):
        table = random.randint(0, random.choice([2, 5, 100]), random.randint(1, 6, 2))
        wide = table if len(table) <= table.shape[1] else table.T
        choices = itertools.permutations(range(wide.shape[1]), len(wide))
        best = max(wide[range(len(wide)), choice].sum() for choice in choices)
        assert matched_total(torch.tensor(table).double()) == best


def test_normalized_mutual_information():
    assert normalized_mutual_information(torch.ones(2, 3)) == pytest.approx(0, abs=1e-6)
    # Two clusters that each hold two of four classes have 1 bit of the classes' 2 bits.
    merged = torch.tensor([[1.0, 1, 0, 0], [0, 0, 1, 1]])
    assert normalized_mutual_information(merged) == pytest.approx(1 / 1.5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["task.examples={data}/labeled"], "several images of"),
        (["task.examples={data}/absent"], "is not a folder"),
        (["task.examples={data}/examples", "model.count=4"], "task.examples has 3 images"),
        (["model.count=80"], "more than the 72 training images"),
        (["model.focus=0"], "focus must be"),
    ],
)
def test_bad_settings(data, tmp_path, settings, message):
    settings = [f"data.root={data}/plain", *(each.format(data=data) for each in settings)]
    with pytest.raises(InputError, match=message):
        run(tmp_path / "run", *settings, base=SMALL)
    assert not (tmp_path / "run").exists()


def test_another_model_is_refused(tmp_path):
    with pytest.raises(InputError, match="needs model=prototypes"):
        run(tmp_path, "task=clustering", "model=cnn", "data.limit=20", base=QUIET)


def test_photographs_of_any_size_get_a_small_common_size(tmp_path):
    (tmp_path / "data").mkdir()
    for number in range(12):
        image = drawing("ring", np.random.RandomState(number))
        image.resize((80 + number, 90)).save(tmp_path / f"data/{number}.jpg")
    settings = [f"data.root={tmp_path}/data", "model.count=2", "trainer.max_steps=1"]
    run(tmp_path / "run", *settings, base=SMALL)
    assert read(tmp_path / "run")["input_shape"] == [3, 32, 32]
    assert "save.keep" in json.loads((tmp_path / "run/summary.json").read_text())["suggested"]


@pytest.mark.parametrize("is_cluttered", [False, True])
def test_only_cluttered_images_are_weighted_toward_the_center(tmp_path, is_cluttered):
    random = np.random.RandomState(0)
    images = np.stack([drawing("ring", random) for _ in range(12)])
    noise = random.randint(0, 10 if is_cluttered else 1, images.shape, "u1") * 2
    np.save(tmp_path / "images.npy", images + noise + random.randint(0, 2, images.shape, "u1"))
    settings = [f"data.root={tmp_path}/images.npy", "model.count=2", "trainer.max_steps=1"]
    run(tmp_path / "run", *settings, base=SMALL)
    options = read(tmp_path / "run")["model"]["options"]
    assert bool(options["focus"]) == bool(options["local_contrast"]) == is_cluttered


def test_the_shipped_prototypes_sort_the_bundled_digits():
    images, labels = stn.data.sample_digits("test")
    with torch.no_grad():
        clusters = stn.load("prototypes_mnist")(images[:500]).argmin(1)
    table = (10 * clusters + labels[:500]).bincount(minlength=100).view(10, 10)
    assert sorted(table.argmax(1).tolist()) == list(range(10)) and table.amax(1).sum() > 0.95 * 500


@pytest.mark.slow
def test_the_commands_of_the_manual(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(data / "plain", "signs")
    run_walk_through("prototypes.md", "trainer.max_steps=5")
    assert list(rows("clusters.csv")[0]) == ["path", "cluster", "distance"]
    assert len(list((tmp_path / "aligned").iterdir())) == 90
