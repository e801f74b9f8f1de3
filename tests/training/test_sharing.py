"""Opening someone else's run executes none of their code, and sharing a run leaks no secrets."""

import random
import zipfile

import pytest
import yaml
from lightning.pytorch.loggers.logger import DummyLogger

import stn
from stn._base.redaction import without_secrets
from stn.cli import main
from stn.training import compose
from stn.training._config.overrides import escaped, unescaped
from tests import runs

OWN_MODEL = ["model=tests.runs.OwnNet", "trainer.max_epochs=1"]


def become_someone_else(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another_home"))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    runs.run(folder, "trainer.max_epochs=1")
    return folder, yaml.safe_load((folder / "config.yaml").read_text())


def edited(finished, changes):
    folder, config = finished
    (folder / "config.yaml").write_text(yaml.safe_dump(config | changes))
    return folder


@pytest.mark.parametrize("place", ["callback", "argument", "logger", "optimizer", "augment"])
def test_code_that_only_the_stored_file_names_is_not_run(finished, tmp_path, place):
    call, config = {"_target_": "os.makedirs", "name": str(tmp_path / "made")}, finished[1]
    packaged = {"_target_": "lightning.pytorch.callbacks.LambdaCallback", "setup": call}
    changes = {
        "callback": {"callbacks": {"a": call}},
        "argument": {"callbacks": {"a": packaged}},
        "logger": {"logger": call},
        "optimizer": {"optimizer": config["optimizer"] | {"name": "os.makedirs"}},
        "augment": {"data": config["data"] | {"augment": ["flip", {"name": "os.makedirs"}]}},
    }
    with pytest.raises(stn.InputError, match=r"allow=\[os.makedirs\]"):
        runs.resume(edited(finished, changes[place]), "trainer.max_epochs=2")
    assert not (tmp_path / "made").exists()


def test_a_stored_file_cannot_read_the_environment(finished, monkeypatch):
    monkeypatch.setenv("PRIVATE", "hunter2")
    logger = {"_target_": "lightning.pytorch.loggers.CSVLogger", "name": "${oc.env:PRIVATE}"}
    assert compose([f"resume={edited(finished, {'logger': logger})}"])["logger"] == logger


def test_resuming_custom_code_needs_allow_only_for_another_user(tmp_path, monkeypatch):
    runs.run(tmp_path / "run", *OWN_MODEL, base=runs.SHORT)
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    assert runs.resume(moved, "trainer.max_epochs=2")["train_steps"] == 10
    become_someone_else(monkeypatch, tmp_path)
    with pytest.raises(stn.InputError, match=r"allow=\[tests.runs.OwnNet\]"):
        runs.resume(moved)
    # Repeating the original command also allows the code.
    assert compose([*runs.SHORT, *OWN_MODEL, f"resume={moved}"])["resume"]
    assert (
        runs.resume(moved, "allow=tests.runs.OwnNet", "trainer.max_epochs=3")["train_steps"] == 15
    )


class Tracker(DummyLogger):
    seen, parameters = [], []

    def __init__(self, uri=None, api_key=None):
        super().__init__()
        self.seen.append((uri, api_key))

    def log_hyperparams(self, parameters):
        self.parameters.append(parameters)


SECRETS = [
    f"logger._target_={__name__}.Tracker",
    "logger.uri='https://ann:hunter2@tracker.invalid/a'",
    "logger.api_key=hunter2",
]


def assert_no_secret_in(folder):
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        assert b"hunter2" not in path.read_bytes(), path
        if zipfile.is_zipfile(path):  # the check above is valid only for uncompressed archives
            assert all(entry.compress_type == 0 for entry in zipfile.ZipFile(path).infolist())


def test_no_file_holds_a_secret_and_the_run_resumes_with_them(tmp_path):
    runs.run(tmp_path, *SECRETS, "trainer.max_epochs=1")
    runs.resume(tmp_path, "trainer.max_epochs=2")
    assert Tracker.seen[-2:] == [("https://ann:hunter2@tracker.invalid/a", "hunter2")] * 2
    assert "hunter2" not in str(Tracker.parameters)
    assert runs.read(tmp_path)["config"]["logger"]["uri"] == "https://tracker.invalid/a"
    assert_no_secret_in(tmp_path)


def test_no_file_or_output_of_a_sweep_holds_a_secret(tmp_path, capsys):
    options = [*runs.TINY, *SECRETS, "trainer.max_steps=1", f"output_dir={tmp_path}"]
    assert main(["train", "--multirun", "seed=0", *options]) == 0
    assert "hunter2" not in "".join(capsys.readouterr())
    assert_no_secret_in(tmp_path)


@pytest.mark.parametrize(
    ("given", "public"),
    [
        ("postgresql://me:p@ss/w@db.invalid:5432/x", "postgresql://db.invalid:5432/x"),
        ("https://token@host.invalid/x", "https://host.invalid/x"),
        ("https://host.invalid/x?a=1&sig=abc&b=2", "https://host.invalid/x?a=1&sig=&b=2"),
        ("++logger.password=a=b", "++logger.password=null"),
        ("logger={name:a,api_token:b}", "logger={name:a,api_token:null}"),
        (
            {"HF_TOKEN": "a", "x": [{"db_password": "b"}]},
            {"HF_TOKEN": None, "x": [{"db_password": None}]},
        ),
        *((same, same) for same in ("file:///data/a@b", "https://host.invalid/a@b", "me@home")),
        *[({"pad_token": "<pad>", "token": 3},) * 2],
    ],
)
def test_what_counts_as_a_secret(given, public):
    assert without_secrets(given) == public


def test_unescaping_reverses_escaping():
    draw = random.Random(0)
    texts = ["".join(draw.choices(["\\", "${", "$", "{", "a"], k=6)) for _ in range(500)]
    assert unescaped(escaped({"a": texts})) == {"a": texts}
