"""Complete training runs, with different settings, tasks and data."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

import stn
import stn.models
from stn import InputError
from stn.training import DataModule, Learner, compose, evaluate
from stn.training._config.schema import Trainer
from stn.training._loop.trainer import make_trainer
from tests.images import clean_folder, idx_folder
from tests.runs import (
    QUIET,
    SHORT,
    SMALL_MODEL,
    at_batch,
    image_folder_overrides,
    read,
    rows,
    run,
    same_weights,
)


def test_a_run_learns_and_writes_its_folder(tmp_path):
    overrides = ["data.limit=1000", "data.distortion=null", "trainer.max_epochs=2"]
    summary = run(tmp_path, *overrides, base=["~recipe", "trainer.accelerator=cpu"])
    assert summary == json.loads((tmp_path / "summary.json").read_text())
    assert summary["test_accuracy"] > 0.7
    assert (summary["train_samples_seen"], summary["test_samples"]) == (2000, 1000)
    assert summary["call_path"] == "native"
    assert summary["backend"] == stn.backend() and summary["train_seconds"] > 0
    assert summary["versions"]["stn"] == stn.__version__
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["data"]["limit"] == 1000
    logged = rows(tmp_path / "metrics.csv")
    assert [row["step"] for row in logged if row["val_accuracy"]] == ["16", "32"]
    assert [float(r["test_accuracy"]) for r in logged if r["test_accuracy"]] == [
        summary["test_accuracy"]
    ]
    for name in ("warps.png", "warps.gif", "curves.png"):
        with Image.open(tmp_path / name) as image:
            assert np.asarray(image.convert("L")).std() > 0


def test_the_seed_decides_the_run(tmp_path):
    for name, seed in (("first", 0), ("again", 0), ("other", 1)):
        torch.rand(seed + 1)
        run(tmp_path / name, f"seed={seed}", "trainer.max_steps=2")
    assert same_weights(tmp_path / "first", tmp_path / "again")
    assert not same_weights(tmp_path / "first", tmp_path / "other")


def test_the_best_checkpoint_is_chosen_on_validation_and_is_the_one_tested(tmp_path):
    def corrupt_bias(learner, loss):
        learner.model.classifier[-1].bias.data[0] = 1000

    with at_batch(15, corrupt_bias):
        summary = run(tmp_path / "run", "data.distortion=null", "optimizer.lr=0.02")
    assert read(tmp_path / "run")["global_step"] == 15
    assert read(tmp_path / "run", "best")["global_step"] == summary["best_step"] < 15
    overrides = [f"checkpoint={tmp_path / 'run'}", f"output_dir={tmp_path / 'eval'}", "mistakes=0"]
    assert evaluate(compose(overrides, command="eval"))["test_loss"] == summary["test_loss"] < 10


def test_a_run_that_ends_within_an_epoch_is_validated_there(tmp_path):
    summary = run(tmp_path, "trainer.max_steps=7", "trainer.check_val_every_n_epoch=3")
    assert (summary["best_step"], summary["train_samples_seen"]) == (7, 70 + 32)


def test_max_steps_overrides_min_epochs(tmp_path):
    assert run(tmp_path, "trainer.max_steps=2", "trainer.min_epochs=3")["train_steps"] == 2


def test_a_size_that_cannot_fit_is_refused_before_any_image_is_resized(tmp_path, monkeypatch):
    monkeypatch.setattr("stn.data.readers.image.DecodedImage.resized", None)
    huge = ["data.image_size=16000", "data.batch_size=1000"]
    with pytest.raises(InputError, match=r"data\.image_size=.* needs at least [\d,.]+ GB"):
        run(tmp_path / "run", *image_folder_overrides(clean_folder(tmp_path / "set", 334)), *huge)


def test_a_step_whose_activations_cannot_fit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=10**7))
    with pytest.raises(InputError, match=r"a step on 70 samples needs at least"):
        run(tmp_path, "data.batch_size=70", "model.widths=[512,4]")


def test_penalties_are_added_to_the_loss(tmp_path):
    for name, weight in (("off", 0), ("on", 1)):
        run(
            tmp_path / name,
            "model.penalties.identity=10",
            f"loss.penalty_weight={weight}",
            "trainer.max_steps=4",
        )
    run(tmp_path / "none", "trainer.max_steps=4")
    assert same_weights(tmp_path / "off", tmp_path / "none")
    assert not same_weights(tmp_path / "on", tmp_path / "none")


def test_steps_never_go_through_lightnings_slow_logging(tmp_path, monkeypatch):
    monkeypatch.setattr(Learner, "log", lambda *args, **kwargs: pytest.fail("self.log was called"))
    run(tmp_path, "trainer.max_epochs=1")
    assert len([row for row in rows(tmp_path / "metrics.csv") if row["train_loss"]]) == 1


LEARNS = [
    *SHORT,
    "data.limit=256",
    "data.distortion=null",
    "model.start=0.9",
    "model.widths=[8,16]",
]


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    return run(tmp_path_factory.mktemp("learned"), base=LEARNS)


@pytest.mark.parametrize(
    "switches",
    [
        ["trainer.precision=bf16-mixed", "trainer.gradient_clip_val=1"],
        ["compile=aot_eager"],
        pytest.param(["compile=true"], marks=pytest.mark.slow),
        ["channels_last=false"],
    ],
    ids=lambda switches: switches[0],
)
def test_speed_switches_leave_the_result_and_the_checkpoint_usable(tmp_path, switches, learned):
    switched = run(tmp_path, *switches, base=LEARNS)
    assert switched["test_accuracy"] > 0.7
    assert switched["test_loss"] == pytest.approx(
        learned["test_loss"], rel=0.3 if "bf16" in switches[0] else 0.05
    )
    model = stn.load(tmp_path)
    inputs, labels = DataModule(read(tmp_path)["config"]["data"]).data.preview(256, "test")
    assert (model(inputs).argmax(1) == labels).float().mean() == switched["test_accuracy"]


@pytest.mark.parametrize(
    ("overrides", "metric"),
    [
        (["model=recurrent_st", "data.distortion=sequence"], "test_sequence_accuracy"),
        (["model=registration", "data.distortion=pair"], "test_error"),
        (["model=multi_st", "data.distortion=addition"], "test_accuracy"),
    ],
    ids=["sequence", "registration", "addition"],
)
def test_other_tasks_get_the_same_metrics_from_train_and_eval(tmp_path, overrides, metric):
    summary = run(tmp_path / "run", *overrides, "data.limit=20", "trainer.max_steps=2", base=SHORT)
    arguments = [f"checkpoint={tmp_path / 'run'}", f"output_dir={tmp_path / 'eval'}", "mistakes=2"]
    assert math.isfinite(summary[metric]) and summary["test_samples"] == 20
    assert evaluate(compose(arguments, command="eval"))[metric] == summary[metric]


def test_volumes_in_an_array_train(tmp_path):
    volumes = np.random.RandomState(0).rand(20, 8, 8, 8)
    np.savez(tmp_path / "set.npz", volumes=volumes, labels=np.arange(20) % 2)
    overrides = ["data=arrays", f"data.root={tmp_path / 'set.npz'}", "trainer.max_steps=1"]
    run(tmp_path / "run", *overrides, "model=st_3d", base=QUIET)
    assert stn.load(tmp_path / "run")(torch.zeros(3, 1, 8, 8, 8)).shape == (3, 2)


def test_pairs_without_labels_register_but_do_not_classify(tmp_path):
    np.save(tmp_path / "pairs.npy", np.random.RandomState(0).rand(20, 2, 16, 16))
    overrides = ["data=arrays", f"data.root={tmp_path / 'pairs.npy'}", "trainer.max_steps=1"]
    with pytest.raises(InputError, match="has no labels"):
        run(tmp_path / "run", *overrides, base=QUIET)
    assert run(tmp_path / "run", *overrides, "model=registration", base=QUIET)["test_error"] > 0


@pytest.mark.parametrize(
    "source", [["data=fashion_mnist"], ["data=torchvision", "data.dataset=FashionMNIST"]]
)
def test_distortions_apply_to_other_sets(tmp_path, source):
    idx_folder(tmp_path / "FashionMNIST/raw")
    local = [f"data.root={tmp_path}", "data.download=false", "data.distortion=cluttered"]
    run(tmp_path / "run", *source, *local, "trainer.max_steps=1")
    model = stn.load(tmp_path / "run")
    assert (model.input_shape, model.class_names[1]) == ([1, 60, 60], "Trouser")


def test_streaming_through_workers_changes_nothing(tmp_path):
    base = [
        *SMALL_MODEL,
        *QUIET,
        *image_folder_overrides(clean_folder(tmp_path / "set")),
        "trainer.max_epochs=2",
    ]
    run(tmp_path / "held", base=base)
    run(tmp_path / "streamed", "data.cache_mb=0", "data.num_workers=2", base=base)
    assert same_weights(tmp_path / "held", tmp_path / "streamed")


def test_a_class_of_one_sample_is_pointed_out(tmp_path, caplog):
    root = clean_folder(tmp_path / "set")
    (root / "strpie").mkdir()
    (root / "stripe/00000.png").rename(root / "strpie/00000.png")
    run(tmp_path / "run", *image_folder_overrides(root), "trainer.max_steps=1")
    assert "they are misspelled: 'strpie'" in caplog.text


def inputs_of(loader, data, training=False):
    return torch.cat([data.data.prepare(batch, "cpu", training).inputs for batch in loader])


def test_distortions_are_fixed_for_evaluation_and_fresh_for_training():
    sizes = [["data.batch_size=8"], ["data.batch_size=50", "data.eval_batch_size=7"]]
    first, second = (
        DataModule(compose(["data.limit=200", *size])["data"], seed=seed)
        for seed, size in enumerate(sizes)
    )
    for loader in (DataModule.val_dataloader, DataModule.test_dataloader):
        assert torch.equal(inputs_of(loader(first), first), inputs_of(loader(second), second))
    loader = first.train_dataloader()
    epochs = torch.cat([inputs_of(loader, first, training=True) for _ in range(2)])
    assert len(epochs.flatten(1).unique(dim=0)) == 400


def test_augmentation_is_for_training_only():
    plain, augmented = (
        DataModule(
            compose(["data.limit=40", "data.distortion=null", f"data.augment={name}"])["data"]
        )
        for name in ("null", "r")
    )
    assert torch.equal(plain.data.preview(40)[0], augmented.data.preview(40)[0])
    batches = [inputs_of(data.train_dataloader(), data, True) for data in (plain, augmented)]
    assert not torch.equal(*batches)


@pytest.mark.parametrize(("has_bfloat16", "expected"), [(True, "bf16-mixed"), (False, "32-true")])
def test_automatic_precision_depends_on_the_hardware(monkeypatch, has_bfloat16, expected):
    for unit in ("avx512_bf16", "amx_tile"):
        monkeypatch.setattr(torch.cpu, f"_is_{unit}_supported", lambda: has_bfloat16, raising=False)
    settings = Trainer.parse({"precision": "auto", "accelerator": "cpu"})
    assert make_trainer(settings).precision == expected
