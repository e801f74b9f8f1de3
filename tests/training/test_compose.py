"""Composing configs from overrides and files, and the errors for wrong settings."""

import argparse
import re

import pytest
import yaml

import stn
from stn import InputError
from stn._automation.suggestions import suggested_before_reading
from stn._base.configs import builtin_configs
from stn._base.settings import keys_of
from stn.training import compose
from stn.training._config.catalog import config_files
from stn.training._config.resolve import merge, resolve
from stn.training._config.schema import Train
from stn.training._loop.optimizers import check_optimizer
from tests.runs import (
    SHORT,
    run,
)
from tests.support.paths import REPOSITORY

EXPERIMENT = "# @package _global_\n# Grüße\ndefaults:\n  - override /model: cnn\nseed: 5\n"


@pytest.fixture
def write_config(tmp_path):
    def write_config(name, text, encoding="utf-8"):
        path = tmp_path / "configs" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode(encoding))
        return tmp_path / "configs"

    return write_config


@pytest.mark.parametrize("name", config_files(builtin_configs(), "experiment"))
def test_every_experiment_composes_from_any_folder(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = compose([f"experiment={name}"])
    check_optimizer(resolve(config).optimizer)
    assert config != compose()


def test_hydras_own_argument_parser_is_never_built(monkeypatch):
    # Hydra's argument parser fails on Python 3.14.
    monkeypatch.setattr(argparse.ArgumentParser, "add_argument", None)
    assert compose(["seed=3"])["seed"] == 3


@pytest.mark.parametrize(
    "path",
    [
        "epoch=3-step=10.ckpt",
        "a,b",
        "x[1] (2)",
        "it's",
        'a"b',
        "données/写真",
        "2024_01",
        "1e3",
        "C:\\a\\",
        "true",
        "a${b}",
        "a${",
        "${no:such}/x\\${b}",
    ],
)
def test_paths_are_taken_literally(path):
    config = compose(["data=image_folder", f"data.root={path}", f"output_dir={path}"])
    assert config["data"]["root"] == config["output_dir"] == path
    assert compose([f"checkpoint={path}"], command="predict")["checkpoint"] == path


def test_quotes_and_plus_still_work():
    config = compose(["+experiment=mnist", "+seed=4", "data.root='a b'"])
    assert (config["seed"], config["data"]["root"]) == (4, "a b")
    assert compose(["+input='a b'"], command="predict")["input"] == "a b"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model=st_cn", "did you mean 'st_cnn'"),
        ("experiment=mnsit", "did you mean 'mnist'"),
        ("modle=cnn", "did you mean 'model'"),
        ("epochs=3", "did you mean 'trainer.max_epochs'"),
        ("+trainer.max_epoch=3", "did you mean 'trainer.max_epochs'"),
        ("trainr.max_epochs=3", "did you mean 'trainer'"),
        ("+model.widht=3", "did you mean 'model.widths'"),
        ("model.transform=afine", "'affine'"),
        ("model.penalties.scal=1", "'scale'"),
        ("data.batchsize=3", "did you mean 'data.batch_size'"),
        ("data.distortion=clutered", "'cluttered'"),
        ("data.distortion.degres=3", "'degrees'"),
        ("optimizer.weight_decai=0", "did you mean 'optimizer.weight_decay'"),
        ("loss.smoothing=0", "did you mean 'loss.label_smoothing'"),
        ("optimizer.lr=fast", "optimizer.lr must be a positive number, got 'fast'"),
        ("optimizer.betas=[2,3]", "Invalid beta"),
        ("data.batch_size=0", "must be a positive integer"),
        ("data.augment=cluttered", "must keep the channels, size"),
        ("data.distortion=pair", "made for registration"),
        ("model.num_classes=3", "comes from the data"),
        ("trainer.max_epochs=0", "trainer.max_epochs must be"),
        ("trainer.max_epochs=-1", "needs a length"),
        ("trainer.precision=64-true", "trainer.precision must be"),
        ("trainer.logger=true", "cannot be set"),
        ("compile=indutcor", "did you mean 'inductor'"),
        ("model.antialias=off", "model.antialias must be true or false, got 'off'"),
        ("model.dropout=half", "model.dropout must be a number"),
        ("model.hidden=3000000000", "GB of memory"),
        (f"model.hidden={10**30}", "model st_cnn"),
        ("optimizer.amsgrad=no", "optimizer.amsgrad must be true or false"),
        ("optimizer.schedule=linear", "optimizer.schedule must be 'one_cycle', "),
        ("pictures=off", "pictures must be true or false"),
        ("save=3", "save must be a section"),
        ("trainer.benchmark=off", "trainer.benchmark must be true or false"),
        ("trainer.val_check_interval=1.5", "trainer.val_check_interval must be"),
        ("trainer.val_check_interval=0", "trainer.val_check_interval must be"),
        ("trainer.val_check_interval=9", "more than the 5 batches"),
        ("trainer.limit_val_batches=-1", "trainer.limit_val_batches must be"),
        ("trainer.limit_val_batches=0.01", "trainer.limit_val_batches=0.01 leaves none"),
        ("trainer.max_time=5", "trainer.max_time must be DD:HH:MM:SS"),
        ("trainer.max_time=1h", "trainer.max_time must be DD:HH:MM:SS"),
        ("trainer.max_time={minuts:1}", "minuts"),
        ("data.distortion.size=160000", "GB of memory"),
        ("task=regresion", "did you mean 'regression'"),
        ("task=sequence", "made for classification"),
        ("task=tests.runs.OwnNet", "subclass of stn.tasks.Task"),
        ("task.fraction=true", "did you mean 'task.fractions'"),
        ("callbacks=early_stoping", "did you mean 'early_stopping'"),
        ("callbacks.early_stopping.patience=3", "pick one with callbacks=NAME"),
        ("callbacks.mine._target_=no.such.Thing", "cannot be imported"),
        ("logger._target_=torch.nn.Linear", "is not a Logger"),
        ("logger=[mlflow,wandb]", "takes one logger"),
        ("seed=1,2", "--multirun"),
        ("seed", "expected key=value"),
        ("seed=(", "cannot parse 'seed="),
    ],
)
def test_a_wrong_setting_gets_one_line_and_leaves_no_folder(tmp_path, override, message):
    with pytest.raises(InputError) as error:
        run(tmp_path / "run", override, base=SHORT)
    assert message in str(error.value) and "\n" not in str(error.value)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_user_experiment_is_read_in_any_encoding(write_config, encoding):
    folder = write_config("experiment/mine.yaml", EXPERIMENT.replace("\n", "\r\n"), encoding)
    config = compose(["experiment=mine"], config_dir=folder)
    assert (config["model"]["name"], config["seed"]) == ("cnn", 5)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("mine", "seed: 5\n", "must start with the line: # @package _global_"),
        ("mine", EXPERIMENT + "sede: 1\n", "did you mean 'seed'"),
        ("mine", EXPERIMENT + "trainer:\n\tmax_epochs: 1\n", r"mine\.yaml, line 7"),
        ("mine", EXPERIMENT + "output_dir: 2024_01\n", "must be text"),
        ("mnist", EXPERIMENT, "name of a built-in config"),
    ],
)
def test_mistakes_in_an_experiment_are_reported(write_config, name, text, message):
    folder = write_config(f"experiment/{name}.yaml", text)
    with pytest.raises(InputError, match=message):
        resolve(compose([f"experiment={name}"], config_dir=folder))


def test_a_config_that_hydra_would_not_see_is_named(write_config):
    with pytest.raises(InputError, match=r"mine\.yml would be ignored"):
        compose(["experiment=mine"], config_dir=write_config("experiment/mine.yml", EXPERIMENT))


def test_paths_are_interpolated_in_files_but_not_on_the_command_line(write_config):
    for path in ("a${seed}", "${oc.env:HOME}/a", "'a${seed}'"):
        assert compose([f"output_dir={path}"])["output_dir"] == path.strip("'")
    folder = write_config("experiment/mine.yaml", EXPERIMENT + "output_dir: run${seed}\n")
    assert compose(["experiment=mine"], config_dir=folder)["output_dir"] == "run5"


@pytest.mark.parametrize("optimizer", ["adamw", "muon", "sgd"])
@pytest.mark.parametrize("data", ["mnist_sample", "mnist"])
def test_the_model_choice_keeps_the_learning_rate_length_and_widths(optimizer, data):
    configs = [
        compose([f"model={model}", f"optimizer={optimizer}", f"data={data}"])
        for model in ("cnn", "st_cnn")
    ]
    configs = [merge(config, suggested_before_reading(config)) for config in configs]
    assert configs[0]["model"]["widths"] == configs[1]["model"]["widths"]
    expected = yaml.safe_load((builtin_configs() / f"optimizer/{optimizer}.yaml").read_text())
    assert configs[0]["trainer"] == configs[1]["trainer"]
    assert configs[0]["optimizer"] == configs[1]["optimizer"] == expected


def test_the_docs_list_the_keys_of_the_schema_and_no_others():
    pages = ("runs", "own-data", "augmentation", "callbacks", "tasks")
    text = "".join((REPOSITORY / f"docs/{page}.md").read_text() for page in pages)
    keys = set(keys_of(Train))
    ours = {key for key in keys if not key.startswith("trainer.") and not key.endswith(".name")}
    assert {key for key in ours if not re.search(rf"[` ]{key}[`=.]", text)} == set()
    named = set(re.findall(r"[` ]((?:data|loss|save|optimizer)\.\w+)", text))
    assert named - keys == set()


@pytest.mark.parametrize(
    "override",
    ["model.widths=" + "[" * 2000 + "]" * 2000, "a." * 2000 + "b=1", "input=" + "${" * 2000],
    ids=["list", "key", "interpolation"],
)
def test_an_override_that_is_nested_too_deep_is_refused(override):
    with pytest.raises(stn.InputError, match="nested more than 32 levels deep"):
        compose([override])


def test_a_config_file_that_is_nested_too_deep_is_refused(tmp_path):
    (tmp_path / "deep.yaml").write_text("a: " + "[" * 2000 + "]" * 2000)
    with pytest.raises(stn.InputError, match="nested more than 32 levels deep"):
        compose(config_dir=tmp_path, config_name="deep")
