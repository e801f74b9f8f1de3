"""Turning overrides into a config."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from stn._base.errors import InputError
from stn._base.keys import Keys
from stn._checkpoints.fine_tuning import model_section
from stn.training._config.command_keys import COMMAND_KEYS
from stn.training._config.hydra_setup import PathLike, hydra_for, parse_yaml, plain_errors
from stn.training._config.overrides import (
    escaped,
    expand_own_classes,
    key_of,
    normalize,
    picks_group,
)
from stn.training._config.resolve import merge
from stn.training._config.schema import Config
from stn.training._config.stored import (
    code_named_by,
    config_to_resume,
    find_run,
    require_trust,
)


def compose(
    overrides: Sequence[str] = (),
    *,
    command: str = "train",
    config_dir: PathLike | None = None,
    config_name: str | None = None,
) -> Config:
    """The config, as plain dicts and lists, that `stn COMMAND OVERRIDES...` would run.

    For "train", the model's section holds only the options that were set, and a few other keys are
    `auto` unless they were set. `train` fills these in. A value that you assign counts as set.

    Args:
        overrides: as on the command line, such as `["model=cnn", "seed=1"]`. With `resume=`, they
            apply to the config that the run saved.
        command: "train", "choose", "eval", "predict" or "export".
        config_dir: a folder of your own configs, laid out like the package's.
        config_name: a top-level config in that folder, in place of the command's.
    """
    if command in COMMAND_KEYS:
        return _without_groups(COMMAND_KEYS[command], overrides, config_dir, config_name)
    overrides = expand_own_classes(overrides)
    resume = _apply({}, [o for o in overrides if key_of(o) == "resume"]).get("resume")
    if command == "train" and resume:
        return _resumed(resume, overrides, config_dir)
    # These commands change a data section that Hydra cannot know: a checkpoint's or a candidate's.
    data = [
        o for o in overrides if command in ("eval", "choose") and key_of(o).split(".")[0] == "data"
    ]
    with hydra_for(config_dir) as hydra:
        composed = hydra.compose_config(
            config_name or command,
            [normalize(o) for o in overrides if o not in data],
            RunMode.RUN,
            with_log_configuration=False,
        )
        config = to_plain(composed)
    if data:
        groups = [o for o in data if picks_group(o)]
        base = {"data": merge(compose(groups, config_dir=config_dir))["data"]} if groups else {}
        if "data=mnist_sample" in groups:  # its distortion is the default run's, not this model's
            base["data"]["distortion"] = {"name": None}
        config |= _apply(base, [o for o in data if o not in groups])
    return with_model_of_init(config, overrides) if command == "train" else config


def with_model_of_init(config: Config, overrides: Sequence[str]) -> Config:
    """With `init=` and no choice of model, the model is the trained one, with any changes."""
    keys = {key_of(override) for override in overrides}
    if "init" not in keys or not isinstance(config["init"], str) or keys & {"model", "experiment"}:
        return config
    changes = [o for o in overrides if key_of(o).startswith("model.")]
    return config | _apply({"model": model_section(config["init"])}, changes)


def to_plain(config: DictConfig) -> Config:
    keys = [str(key) for key in config if key != "hydra"]
    # Hydra's own section holds values that only exist inside a job.
    plain: Any = OmegaConf.to_container(
        OmegaConf.masked_copy(config, keys), resolve=True, throw_on_missing=True
    )
    return plain


def with_changes(config: Config, changes: Config) -> Config:
    with plain_errors():
        return to_plain(DictConfig(OmegaConf.merge(escaped(config), escaped(changes))))


def _apply(config: Config, overrides: Sequence[str]) -> Config:
    """Apply overrides of single keys to a config that is already composed."""
    with plain_errors():
        node = OmegaConf.create(escaped(config))
        for parsed in OverridesParser.create().parse_overrides([normalize(o) for o in overrides]):
            if parsed.is_sweep_override() or parsed.is_delete():
                raise InputError(f"expected one value for {parsed.key_or_group}")
            OmegaConf.update(node, parsed.key_or_group, parsed.value(), force_add=True)
        return to_plain(node)


def _resumed(resume: str, overrides: list[str], config_dir: PathLike | None) -> Config:
    folder, groups = find_run(resume), [o for o in overrides if picks_group(o)]
    saved, is_own = config_to_resume(folder)
    if any(key_of(group) not in ("callbacks", "logger") for group in groups):
        # This is the first command line again, with resume= added. It must mean the same run.
        first = compose([o for o in overrides if key_of(o) != "resume"], config_dir=config_dir)
        return first | {"resume": resume}
    chosen = compose(groups, config_dir=config_dir) if groups else {}
    typed = {key: chosen[key] for key in map(key_of, groups)}
    config = _apply(saved | typed, [o for o in overrides if o not in groups])
    if not is_own:
        words = {word for o in overrides for word in re.findall(r"[\w.]+", o.partition("=")[2])}
        require_trust(folder, config, words | code_named_by(typed))
    return config


def _without_groups(
    keys: type[Keys], overrides: Sequence[str], config_dir: PathLike | None, name: str | None
) -> Config:
    """The keys of a command that has no config groups. As with Hydra, a key's last value counts."""
    latest = {key_of(override): override for override in overrides}
    config = keys.read(list(latest.values()))
    if name is not None:
        path = Path(config_dir or ".", f"{name.removesuffix('.yaml')}.yaml").expanduser()
        own = to_plain(parse_yaml(path)[1])
        config |= {key: value for key, value in own.items() if key not in (*latest, "defaults")}
    return config
