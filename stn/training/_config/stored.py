"""Reads and writes a run's config.yaml, in a way that makes it safe to share runs.

Secrets are removed from the file, and code that the file names is run only if the user allows it.
The complete config is also saved as a private copy in the user's state folder, named by the hash of
config.yaml. With that copy, users can resume their own runs without any extra arguments.
"""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from stn._base.errors import InputError
from stn._base.files import write_text
from stn._base.redaction import without_secrets
from stn._checkpoints.format import BEST, LAST, Checkpoint, read_checkpoint
from stn._checkpoints.migration import migrate_config
from stn.models._own_parts import own_parts
from stn.training._config.hydra_setup import parse_yaml
from stn.training._config.overrides import escaped, unescaped
from stn.training._config.resolve import merge
from stn.training._config.schema import PATH_KEYS, Config, Train

CONFIG = "config.yaml"

_TRUSTED_TARGET = re.compile(
    r"(lightning\.pytorch\.(callbacks|loggers)|stn\.training\.callbacks)\.[A-Z]\w*"
)


def to_yaml(config: Config) -> str:
    return OmegaConf.to_yaml(escaped(config))


def find_run(resume: str) -> Path:
    """Return the run folder for `resume=`, which may name the folder or its last checkpoint."""
    folder = Path(resume).expanduser()
    if folder.is_file() and folder.resolve().match(LAST):
        folder = folder.resolve().parents[1]
    for name in (LAST, CONFIG):
        if not (folder / name).is_file():
            raise InputError(
                f"resume={resume}: nothing to resume, since {folder / name} is missing"
            )
    return folder


def inputs_of(settings: Train) -> list[str]:
    """Return the files and folders that a run with these settings reads."""
    paths = [getattr(settings.data, key.removeprefix("data.")) for key in PATH_KEYS]
    if settings.init:
        paths += [settings.init, *(os.path.join(settings.init, name) for name in (BEST, LAST))]
    return [path for path in paths if path]


def write_run_config(folder: Path, config: Config) -> None:
    """Write config.yaml without secrets, and without `output_dir` so that `folder` can be moved."""
    config = {**config, "output_dir": None, "overwrite": False, "resume": None, "allow": []}
    public = without_secrets(config)
    write_text(folder / CONFIG, to_yaml(public))
    if public != config or code_named_by(config):
        # Save the complete config outside the run folder, so that this user can resume the run
        # without extra arguments. If this copy can't be written, resuming will ask the user to
        # pass `allow=` for any custom classes or functions that the config names.
        with contextlib.suppress(OSError, RuntimeError):
            private_copy = _private_copy_path(folder)
            private_copy.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_text(private_copy, json.dumps(config))


def read_run_config(folder: Path, last: Checkpoint | None = None) -> Config:
    """Read a run's config.yaml.

    Interpolations are not resolved, because `${oc.env:...}` in someone else's file could read
    secrets from the user's environment.
    """
    stored = OmegaConf.to_container(parse_yaml(folder / CONFIG)[1], resolve=False)
    return migrate_config(unescaped(stored), last)


def config_to_resume(folder: Path) -> tuple[Config, bool]:
    """Return the run's config, and whether it comes from the current user's private copy.

    If a config has secrets or names custom code, `write_run_config` saves a complete, private copy
    outside the run folder. Finding that copy shows that the current user created the run. If there
    is no such copy, the config comes from the run's config.yaml.
    """
    last = read_checkpoint(folder / LAST)
    try:
        return migrate_config(json.loads(_private_copy_path(folder).read_bytes()), last), True
    except (OSError, RuntimeError, ValueError):
        return read_run_config(folder, last), False


def require_trust(folder: Path, config: Config, trusted: set[str]) -> None:
    """Raise an `InputError` if `config` names a class or function that is not in `trusted`.

    Call this when `config` contains values from a run that someone else created.
    """
    if code := sorted(code_named_by(config) - trusted):
        raise InputError(
            f"{folder / CONFIG} names code that is not part of stn-toolkit; read that file, and "
            f"if you trust it, add allow=[{','.join(code)}] to the command"
        )


def resumed_config(given: Config) -> Config:
    """Return the config `given`, with its unset keys filled in from the run that it resumes."""
    folder = find_run(given["resume"])
    saved, is_own = config_to_resume(folder)
    if not is_own:
        allowed = given.get("allow") or []
        trusted = code_named_by(given) | ({allowed} if isinstance(allowed, str) else set(allowed))
        require_trust(folder, merge(given, saved), trusted)
    return merge(given, saved) | {"suggested": saved.get("suggested", [])}


def _private_copy_path(folder: Path) -> Path:
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    digest = hashlib.sha256((folder / CONFIG).read_bytes()).hexdigest()
    return Path(state, "stn", "configs", f"{digest}.json")


def code_named_by(config: Config) -> set[str]:
    """Return the import paths of the classes and functions that training would call for `config`.

    The callbacks and loggers of Lightning and of this package are left out, because they are
    trusted.
    """
    names = {name for name in _values_of("_target_", config) if not _TRUSTED_TARGET.fullmatch(name)}
    data, model = config.get("data"), config.get("model")
    names.update(own_parts(model).values() if isinstance(model, dict) else ())
    parts = [config.get(key) for key in ("model", "task", "optimizer", "data")]
    for key in ("augment", "distortion") if isinstance(data, dict) else ():
        parts += data[key] if isinstance(data.get(key), list) else [data.get(key)]  # type: ignore[index,union-attr]
    chosen = (part.get("name") if isinstance(part, dict) else part for part in parts)
    return names | {str(name) for name in chosen if "." in str(name)}


def _values_of(key: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        if key in value:
            yield str(value[key])
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _values_of(key, item)
