"""A run's config.yaml, which may have come from someone else, or be given to someone.

The file holds no secrets, and the code that it names is not run unasked. So that one's own runs
resume all the same, their whole config is also kept privately, under the digest of that file.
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
from stn._checkpoints.migration import config_up_to_date
from stn.training._config.hydra_setup import parse_yaml
from stn.training._config.overrides import escaped, unescaped
from stn.training._config.resolve import merge
from stn.training._config.schema import PATH_KEYS, Config, Train

CONFIG = "config.yaml"

_PACKAGED = re.compile(
    r"(lightning\.pytorch\.(callbacks|loggers)|stn\.training\.callbacks)\.[A-Z]\w*"
)


def to_yaml(config: Config) -> str:
    return OmegaConf.to_yaml(escaped(config))


def find_run(resume: str) -> Path:
    """The folder that `resume=` names, itself or by its last checkpoint."""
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
    """The files and folders that the settings name for reading."""
    paths = [getattr(settings.data, key.removeprefix("data.")) for key in PATH_KEYS]
    if settings.init:
        paths += [settings.init, *(os.path.join(settings.init, name) for name in (BEST, LAST))]
    return [path for path in paths if path]


def write_run_config(folder: Path, config: Config) -> None:
    """Without the folder's own name, so that it can be moved."""
    config = {**config, "output_dir": None, "overwrite": False, "resume": None, "allow": []}
    public = without_secrets(config)
    write_text(folder / CONFIG, to_yaml(public))
    if public != config or code_named_by(config):
        with contextlib.suppress(OSError, RuntimeError):  # no home: resume= then asks for allow=
            record = _private_record(folder)
            record.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_text(record, json.dumps(config))


def read_run_config(folder: Path, last: Checkpoint | None = None) -> Config:
    """Nothing in it is interpolated, since `${oc.env:...}` would read the user's secrets."""
    stored = OmegaConf.to_container(parse_yaml(folder / CONFIG)[1], resolve=False)
    return config_up_to_date(unescaped(stored), last)


def config_to_resume(folder: Path) -> tuple[Config, bool]:
    """The run's config, and whether this user wrote it, in which case it has its secrets too."""
    last = read_checkpoint(folder / LAST)
    try:
        return config_up_to_date(json.loads(_private_record(folder).read_bytes()), last), True
    except (OSError, RuntimeError, ValueError):
        return read_run_config(folder, last), False


def require_trust(folder: Path, config: Config, trusted: set[str]) -> None:
    """Raise if `config`, which took values from someone else's run, names code beyond `trusted`."""
    if code := sorted(code_named_by(config) - trusted):
        raise InputError(
            f"{folder / CONFIG} names code that is not part of stn-toolkit; read that file, and "
            f"if you trust it, add allow=[{','.join(code)}]"
        )


def resumed_config(given: Config) -> Config:
    """`given` names a run in `resume`. Each key that it leaves open gets that run's value."""
    folder = find_run(given["resume"])
    saved, is_own = config_to_resume(folder)
    if not is_own:
        allowed = given.get("allow") or []
        trusted = code_named_by(given) | ({allowed} if isinstance(allowed, str) else set(allowed))
        require_trust(folder, merge(given, saved), trusted)
    return merge(given, saved) | {"suggested": saved.get("suggested", [])}


def _private_record(folder: Path) -> Path:
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    digest = hashlib.sha256((folder / CONFIG).read_bytes()).hexdigest()
    return Path(state, "stn", "configs", f"{digest}.json")


def code_named_by(config: Config) -> set[str]:
    """What training would import and call, but for our and Lightning's callbacks and loggers."""
    names = {name for name in _values_of("_target_", config) if not _PACKAGED.fullmatch(name)}
    data = config.get("data")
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
