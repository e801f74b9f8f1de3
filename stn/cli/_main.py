"""Parsing the command line, and turning errors into one line and an exit code."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import torch

import stn
from stn._base.errors import InputError, unknown
from stn.backends._select import want_native_calls
from stn.cli import _help
from stn.cli._console import console

_COMMANDS = (*_help.COMMANDS, "register", "apply")
_FUNCTIONS = {
    "train": "train",
    "choose": "choose",
    "eval": "evaluate",
    "predict": "predict",
    "export": "export",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code.

    `sys.argv` is left alone, because Lightning starts its other processes with it.
    """
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        with console(news_to_stderr=arguments[:1] == ["predict"]):
            return _dispatch(arguments)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `stn list | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except MemoryError:
        on_scans = arguments[0] in ("register", "apply")
        advice = "crop the scans" if on_scans else "lower data.batch_size or data.image_size"
        print(f"error: memory ran out; {advice}", file=sys.stderr)
        return 1
    except (InputError, OSError) as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        is_ours = isinstance(error, OSError) and error.strerror and not error.filename
        print(f"error: {error.strerror if is_ours else error}", file=sys.stderr)  # type: ignore[union-attr]
        return 1


def _dispatch(arguments: list[str]) -> int:
    if not arguments or arguments[0] in ("-h", "--help", "help"):
        print(_help.OVERVIEW)
        return 0
    if arguments[0] == "--version":
        print(f"stn-toolkit {stn.__version__}")
        return 0
    command = arguments[0]
    if command not in _COMMANDS:
        raise unknown("command", command, _COMMANDS)
    if command in ("register", "apply"):
        from stn.cli._scans import run

        return run(command, arguments[1:])
    if {"-h", "--help"} & set(arguments):
        print(_help.COMMANDS[command])
        return 0
    parser = _parser(command)
    options, strays = parser.parse_known_intermixed_args(arguments[1:])
    if strays:
        raise InputError(
            f"stn {command} does not take '{strays[0]}'; settings are written key=value, "
            f"and `stn {command} --help` lists them"
        )
    # Imported here so that each command waits only for what it uses.
    if command == "doctor":
        from stn.cli._doctor import doctor

        return doctor()
    if command == "list":
        from stn.cli._list import show

        show(options.kind, options.config_dir)
    elif command == "compare":
        from stn.cli._compare import compare

        compare(options.folders)
    elif getattr(options, "multirun", False):
        from stn.cli._sweep import sweep

        sweep(options.overrides, options.config_dir, options.config_name)
    else:
        _run_configured(command, options)
    return 0


def _parser(command: str) -> _Parser:
    parser = _Parser(prog=f"stn {command}", add_help=False, allow_abbrev=False)
    if command == "compare":
        parser.add_argument("folders", nargs="+")
    if command == "list":
        parser.add_argument("kind", nargs="?")
    if command in (*_FUNCTIONS, "list"):
        parser.add_argument("--config-dir", "-cd")
    if command in _FUNCTIONS:
        parser.add_argument("overrides", nargs="*")
        parser.add_argument("--config-name", "-cn")
        parser.add_argument("--cfg", "-c", nargs="?", const="job", choices=["job"])
    if command == "train":
        parser.add_argument("--multirun", "-m", action="store_true")
    return parser


def _run_configured(command: str, options: argparse.Namespace) -> None:
    from stn import training
    from stn.training._config.schema import COMMANDS
    from stn.training._config.stored import to_yaml

    config = training.compose(
        options.overrides,
        command=command,
        config_dir=options.config_dir,
        config_name=options.config_name,
    )
    if options.cfg:
        print(to_yaml(config), end="")
        return
    COMMANDS[command].parse(config)  # a misspelt key shouldn't wait for Lightning to be imported
    if command == "train":  # the other cores are idle while it is
        want_native_calls(torch.device("cpu"))
    getattr(training, _FUNCTIONS[command])(config)
