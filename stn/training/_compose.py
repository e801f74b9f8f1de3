"""Turning overrides into a config with Hydra, and Hydra's errors into one line each."""

import copy
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from hydra import version
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from stn.data._errors import InputError, first_line, unknown
from stn.data._files import read_text
from stn.training._catalogue import GROUPS, builtin_configs, config_files
from stn.training._fine_tuning import model_section
from stn.training._run_folder import CONFIG, find_run
from stn.training._schema import TEXT_KEYS, Config, check_resumable

PathLike = str | os.PathLike[str]


def compose(
    overrides: Sequence[str] = (),
    *,
    command: str = "train",
    config_dir: PathLike | None = None,
    config_name: str | None = None,
) -> Config:
    """The config, as plain dicts and lists, that `stn COMMAND OVERRIDES...` would run.

    `config_dir` is a folder of your own configs, laid out like the package's. With `resume=`,
    the overrides apply to the config that the run saved.
    """
    overrides = expand_own_classes(overrides)
    resume = _apply({}, [o for o in overrides if _key(o) == "resume"]).get("resume")
    if command == "train" and resume:
        return _resumed(resume, overrides, config_dir)
    # Evaluation changes the checkpoint's data section, which Hydra cannot know.
    data = [o for o in overrides if command == "eval" and _key(o).split(".")[0] == "data"]
    with hydra_for(config_dir) as hydra:
        composed = hydra.compose_config(
            config_name or command,
            [normalise(o) for o in overrides if o not in data],
            RunMode.RUN,
            with_log_configuration=False,
        )
        config = to_plain(composed)
    if data:
        groups = [o for o in data if _picks_group(o)]
        base = {"data": compose(groups, config_dir=config_dir)["data"]} if groups else {}
        if "data=mnist_sample" in groups:  # its distortion is the default run's, not this model's
            base["data"]["distortion"] = {"name": None}
        config |= _apply(base, [o for o in data if o not in groups])
    return with_model_of_init(config, overrides) if command == "train" else config


def with_model_of_init(config: Config, overrides: Sequence[str]) -> Config:
    """With `init=` and no choice of model, the model is the trained one, with any changes."""
    keys = {_key(override) for override in overrides}
    if "init" not in keys or not isinstance(config["init"], str) or keys & {"model", "experiment"}:
        return config
    changes = [o for o in overrides if _key(o).startswith("model.")]
    return config | _apply({"model": model_section(config["init"])}, changes)


def expand_own_classes(overrides: Sequence[str]) -> list[str]:
    """Spell out `model=package.Class` and `data=package.Class`, which need no config file."""
    expanded = []
    for override in overrides:
        key, value = _key(override), override.partition("=")[2]
        is_class = re.fullmatch(r"\w+(\.\w+)+", value) and not value.endswith(".yaml")
        if key in ("model", "data") and is_class:
            expanded += [f"{key}=custom", f"{key}.name={value}"]
        else:
            expanded.append(override)
    return expanded


def to_plain(config: DictConfig) -> Config:
    keys = [str(key) for key in config if key != "hydra"]
    # Hydra's own section holds values that only exist inside a job.
    plain: Any = OmegaConf.to_container(
        OmegaConf.masked_copy(config, keys), resolve=True, throw_on_missing=True
    )
    return plain


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _picks_group(override: str) -> bool:
    is_section = override.partition("=")[2].startswith("{")
    return _key(override) in (*GROUPS, "recipe") and not is_section


def normalise(override: str, sweep: bool = False) -> str:
    """Quote paths, and let any key be set without `+`, since the schema catches unknown ones."""
    key, (_, equals, value) = _key(override), override.partition("=")
    if override.startswith("~"):
        return override
    if not equals:
        raise InputError(f"expected key=value, got '{override}'")
    if key in TEXT_KEYS or key in ("hydra.run.dir", "hydra.sweep.dir"):
        several = sweep and key != "output_dir" and not os.path.exists(value)
        value = ",".join(map(_quoted, value.split(",") if several else [value]))
    if key.startswith("hydra"):
        return f"{override.partition('=')[0]}={value}"
    if _picks_group(override):
        return f"{key}={value.removesuffix('.yaml')}"
    return f"++{key}={value}"


def _quoted(value: str) -> str:
    if value == "null" or re.fullmatch(r"'.*'|\".*\"", value):
        return value
    return QuotedString(value, Quote.single).with_quotes()


def _apply(config: Config, overrides: Sequence[str]) -> Config:
    """Apply overrides of single keys to a config that is already composed."""
    with _plain_errors():
        node = OmegaConf.create(config)
        for parsed in OverridesParser.create().parse_overrides([normalise(o) for o in overrides]):
            if parsed.is_sweep_override() or parsed.is_delete():
                raise InputError(f"expected one value for {parsed.key_or_group}")
            OmegaConf.update(node, parsed.key_or_group, parsed.value(), force_add=True)
        return to_plain(node)


def _resumed(resume: str, overrides: list[str], config_dir: PathLike | None) -> Config:
    saved = read_run_config(find_run(resume))
    config = copy.deepcopy(saved)
    if any(map(_picks_group, overrides)):
        # The first command line again, with resume= added: it must still mean the same run.
        config = compose([o for o in overrides if _key(o) != "resume"], config_dir=config_dir)
    config = _apply(config, [o for o in overrides if not _picks_group(o)])
    check_resumable(saved, config)
    return config


def read_run_config(folder: Path) -> Config:
    with _plain_errors():
        saved: Any = OmegaConf.to_container(_parse_yaml(folder / CONFIG)[1], resolve=False)
    return saved


def _parse_yaml(path: Path) -> tuple[str, DictConfig]:
    text = "\n".join(read_text(path).splitlines())
    try:
        config = OmegaConf.create(text)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: {error.problem}") from error
    except (yaml.YAMLError, AssertionError, OmegaConfBaseException) as error:
        raise InputError(f"{path} is not a YAML mapping: {first_line(error)}") from error
    if not isinstance(config, DictConfig):
        raise InputError(f"{path}: expected keys and values, got a list")
    return text, config


class _UserConfigs(FileConfigSource):
    """Reads configs as Windows editors save them: Hydra misses a header that follows a BOM."""

    @staticmethod
    def scheme() -> str:
        return "user"

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        text, config = _parse_yaml(path)
        package = re.search(r"^\s*#\s*@package:?\s+(\S+)", text, re.MULTILINE)
        if config_path.startswith("experiment/") and package is None:
            raise InputError(f"{path} must start with the line: # @package _global_")
        header = {"package": package[1] if package else None}
        return ConfigResult(self.provider, f"{self.scheme()}://{self.path}", config, header)


@contextmanager
def hydra_for(config_dir: PathLike | None) -> Iterator[Hydra]:
    """Hydra with its plugins, without `@hydra.main`, whose parser fails on Python 3.14."""
    if version.getbase() is None or not version.base_at_least("1.3"):
        version.setbase("1.3")
    search_path = create_config_search_path(f"file://{builtin_configs()}")
    if config_dir is not None:
        folder = Path(config_dir).expanduser().resolve()
        _check_own_configs(folder)
        SourcesRegistry.instance().register(_UserConfigs)
        search_path.prepend("user", f"user://{folder}", anchor=SearchPathQuery(provider="schema"))
    # The caller may be a Hydra application itself.
    state = GlobalHydra.instance()
    outer, state.hydra = state.hydra, None
    try:
        with _plain_errors():
            yield Hydra.create_main_hydra2("stn", search_path)
    finally:
        GlobalHydra.instance().hydra = outer


def _check_own_configs(folder: Path) -> None:
    if not folder.is_dir():
        raise InputError(f"--config-dir {folder} is not a folder")
    if folder == builtin_configs():
        return
    for group in GROUPS:
        for path in (folder / group).glob("[!.]*"):
            if path.suffix != ".yaml" and path.suffix.lower() in (".yaml", ".yml"):
                raise InputError(f"{path} would be ignored; its name must end in .yaml")
    for group in ("", *GROUPS):
        for name, path in config_files(folder, group).items():
            if name in config_files(builtin_configs(), group):
                raise InputError(f"{path} has the name of a built-in config; rename it")


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        options = [option for option in error.options or () if not option.startswith("_")]
        if not options:
            raise InputError(first_line(error)) from error
        raise unknown(group, name, options) from error
    except OverrideParseException as error:
        raise InputError(
            f"cannot parse '{error.override.lstrip('+')}' ({first_line(error)}); "
            "put the value in quotes that reach the program, as in \"key='value'\""
        ) from error
    except (HydraException, OmegaConfBaseException) as error:
        if isinstance(error.__cause__, InputError):
            raise error.__cause__ from None
        message = first_line(error).replace("'++", "'")
        if message.startswith("Ambiguous value"):
            message += "; add --multirun to sweep over it, or write a list as [a,b]"
        elif error.__cause__ is not None:
            message += f": {first_line(error.__cause__)}"
        raise InputError(message) from error
