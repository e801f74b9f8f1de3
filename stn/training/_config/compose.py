"""Builds a config from command-line overrides."""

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
from stn.training._config.schema import TEXT_KEYS, Config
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
    """Return the config that the command `stn COMMAND OVERRIDES...` would run with.

    For the "train" command, the returned config is incomplete. Its `model` section holds only the
    options that were set explicitly. A few other keys hold the placeholder `auto`. The function
    `train` fills in the missing options and the placeholders. It keeps any value that you assign in
    the returned config.

    Args:
        overrides: Settings as on the command line, such as `["model=cnn", "seed=1"]`. With
            `resume=`, they are applied to the config that the resumed run saved.
        command: "train", "choose", "eval", "predict" or "export".
        config_dir: A folder of your own configs, with the same layout as the package's `configs`.
        config_name: The name of a top-level config in `config_dir`, to use instead of the command's
            default config.

    Returns:
        The config, as plain dicts and lists.

    Raises:
        InputError: If an override or a config file cannot be parsed, or names an unknown option of
            a config group.

    Examples:
        >>> from stn.training import compose
        >>> config = compose(["model=cnn", "seed=1"])
        >>> config["model"]["name"], config["seed"]
        ('cnn', 1)
    """
    if command in COMMAND_KEYS:
        return _compose_without_groups(COMMAND_KEYS[command], overrides, config_dir, config_name)
    overrides = expand_own_classes(overrides)
    resume = _apply({}, [o for o in overrides if key_of(o) == "resume"]).get("resume")
    if command == "train" and resume:
        return _compose_resumed(resume, overrides, config_dir)
    # The Hydra configs of `stn eval` and `stn choose` have no `data` section, because that section
    # is read later from a saved model. So, for these commands, apply the `data` overrides
    # separately, without Hydra.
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
        # `data=mnist_sample` distorts its digits by default. That default is meant only for
        # `stn train`, so turn the distortion off here.
        if "data=mnist_sample" in groups:
            base["data"]["distortion"] = {"name": None}
        config |= _apply(base, [o for o in data if o not in groups])
    return with_model_of_init(config, overrides) if command == "train" else config


def with_model_of_init(config: Config, overrides: Sequence[str]) -> Config:
    """Return `config` with its model section taken from the checkpoint that `init=` names.

    Any `model.*` overrides are applied to that section. The config is returned unchanged if the
    overrides have no `init=`, or if they include `model=` or `experiment=`.
    """
    keys = {key_of(override) for override in overrides}
    if "init" not in keys or not isinstance(config["init"], str) or keys & {"model", "experiment"}:
        return config
    changes = [o for o in overrides if key_of(o).startswith("model.")]
    model = _apply({"model": model_section(config["init"])}, changes)
    trusted = _words_in([*overrides, f"allow={config.get('allow')}"])
    if code := sorted(code_named_by(model) - trusted):
        raise InputError(
            f"init={config['init']} names code that is not part of stn-toolkit; if you trust it, "
            f"add allow=[{','.join(code)}]"
        )
    return config | model


def _words_in(overrides: Sequence[str]) -> set[str]:
    """Return the identifiers and dotted names, such as `my.Model`, in the overrides' values.

    The user typed these names, so any code that they refer to is trusted. Values that are paths or
    other free text are skipped, because someone else may have chosen a file's name.
    """
    values = [o.partition("=")[2] for o in overrides if key_of(o) not in TEXT_KEYS]
    return {word for value in values for word in re.findall(r"[\w.]+", value)}


def to_plain(config: DictConfig) -> Config:
    keys = [str(key) for key in config if key != "hydra"]
    # Leave out the `hydra` section, because some of its values can be resolved only while Hydra is
    # running a job.
    plain: Any = OmegaConf.to_container(
        OmegaConf.masked_copy(config, keys), resolve=True, throw_on_missing=True
    )
    return plain


def with_changes(config: Config, changes: Config) -> Config:
    with plain_errors():
        return to_plain(DictConfig(OmegaConf.merge(escaped(config), escaped(changes))))


def _apply(config: Config, overrides: Sequence[str]) -> Config:
    """Apply `key=value` overrides to a config that is already composed."""
    with plain_errors():
        node = OmegaConf.create(escaped(config))
        for parsed in OverridesParser.create().parse_overrides([normalize(o) for o in overrides]):
            if parsed.is_sweep_override() or parsed.is_delete():
                raise InputError(
                    f"expected one value for {parsed.key_or_group}; in this command, the key can't "
                    "be given a list of values to sweep over, or be deleted with ~"
                )
            OmegaConf.update(node, parsed.key_or_group, parsed.value(), force_add=True)
        return to_plain(node)


def _compose_resumed(resume: str, overrides: list[str], config_dir: PathLike | None) -> Config:
    folder, groups = find_run(resume), [o for o in overrides if picks_group(o)]
    saved, is_own = config_to_resume(folder)
    if any(key_of(group) not in ("callbacks", "logger") for group in groups):
        # The overrides choose a config group such as `model=`, so assume that the user repeated the
        # original command line and added `resume=`. Compose a new config from that command line.
        # Training checks later that the new config matches the saved one.
        first = compose([o for o in overrides if key_of(o) != "resume"], config_dir=config_dir)
        return first | {"resume": resume}
    chosen = compose(groups, config_dir=config_dir) if groups else {}
    chosen_groups = {key: chosen[key] for key in map(key_of, groups)}
    config = _apply(saved | chosen_groups, [o for o in overrides if o not in groups])
    if not is_own:
        require_trust(folder, config, _words_in(overrides) | code_named_by(chosen_groups))
    return config


def _compose_without_groups(
    keys: type[Keys], overrides: Sequence[str], config_dir: PathLike | None, name: str | None
) -> Config:
    """Return the config of a command that has no config groups.

    As with Hydra, the last value is used if a key is given more than once.
    """
    latest = {key_of(override): override for override in overrides}
    config = keys.read(list(latest.values()))
    if name is not None:
        path = Path(config_dir or ".", f"{name.removesuffix('.yaml')}.yaml").expanduser()
        from_file = to_plain(parse_yaml(path)[1])
        config |= {
            key: value for key, value in from_file.items() if key not in (*latest, "defaults")
        }
    return config
