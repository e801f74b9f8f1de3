"""Sets up Hydra with the built-in and the user's configs, and shortens its errors to one line.

No other file in this package uses Hydra's private API.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml
from hydra import version
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from stn._base.configs import builtin_configs
from stn._base.errors import InputError, first_line, unknown
from stn._base.files import read_text
from stn.training._config.catalog import GROUPS, config_files
from stn.training._config.overrides import check_depth

PathLike = str | os.PathLike[str]


def parse_yaml(path: Path) -> tuple[str, DictConfig]:
    text = "\n".join(read_text(path).splitlines())
    try:
        check_depth(str(path), map(_depth_change, yaml.parse(text, yaml.SafeLoader)))
        config = OmegaConf.create(text)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: {error.problem}") from error
    except (yaml.YAMLError, AssertionError, OmegaConfBaseException) as error:
        raise InputError(f"{path} is not a YAML mapping: {first_line(error)}") from error
    if not isinstance(config, DictConfig):
        raise InputError(f"{path}: expected keys and values, got a list")
    return text, config


def _depth_change(event: yaml.Event) -> int:
    return isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)


class _UserConfigs(FileConfigSource):
    """A Hydra `ConfigSource` for the user's YAML files, which may start with a byte order mark.

    Windows editors often write that mark. It makes Hydra's `FileConfigSource` overlook the
    `# @package` header.
    """

    @staticmethod
    def scheme() -> str:
        return "user"

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        text, config = parse_yaml(path)
        package = re.search(r"^\s*#\s*@package:?\s+(\S+)", text, re.MULTILINE)
        if config_path.startswith("experiment/") and package is None:
            raise InputError(f"{path} must start with the line: # @package _global_")
        header = {"package": package[1] if package else None}
        return ConfigResult(self.provider, f"{self.scheme()}://{self.path}", config, header)


@contextmanager
def hydra_for(config_dir: PathLike | None) -> Iterator[Hydra]:
    """Yield a Hydra instance with its plugins loaded.

    This avoids `@hydra.main`, because its argument parser fails on Python 3.14.
    """
    if version.getbase() is None or not version.base_at_least("1.3"):
        version.setbase("1.3")
    search_path = create_config_search_path(f"file://{builtin_configs()}")
    if config_dir is not None:
        folder = Path(config_dir).expanduser().resolve()
        _check_user_configs(folder)
        SourcesRegistry.instance().register(_UserConfigs)
        search_path.prepend("user", f"user://{folder}", anchor=SearchPathQuery(provider="schema"))
    # The caller may itself be a Hydra application, so restore its global Hydra instance afterward.
    state = GlobalHydra.instance()
    outer, state.hydra = state.hydra, None
    try:
        with plain_errors():
            yield Hydra.create_main_hydra2("stn", search_path)
    finally:
        GlobalHydra.instance().hydra = outer


def _check_user_configs(folder: Path) -> None:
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
def plain_errors() -> Iterator[None]:
    """Convert the errors of Hydra and OmegaConf into one-line `InputError`s."""
    try:
        yield
    except MissingConfigException as error:
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        options = [option for option in error.options or () if not option.startswith("_")]
        if (group, name) == ("hydra/sweeper", "optuna"):
            raise InputError(
                "the Optuna sweeper is not installed; run: pip install hydra-optuna-sweeper"
            ) from error
        if not options:
            raise InputError(first_line(error)) from error
        raise unknown(group, name, options) from error
    except OverrideParseException as error:
        raise InputError(
            f"cannot parse '{error.override.lstrip('+')}' ({first_line(error)}); "
            "quote the value twice, because the shell removes the outer quotes: \"key='value'\""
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
