"""The entry point, which parses the command line and reports each error as a single line.

Printing a help text must be quick. So this module and the `Keys` classes import neither torch nor
Hydra, and a command's own modules are imported only when that command runs.
"""

import argparse
import gc
import importlib
import inspect
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

import stn
from stn._base.errors import InputError, unknown
from stn._base.keys import Keys
from stn.cli import _help
from stn.cli._compare_keys import CompareKeys
from stn.cli._console import console
from stn.cli._keys import AlignKeys, ApplyKeys, RegisterKeys
from stn.training._config.command_keys import COMMAND_KEYS

# The command NAME is run by the function NAME in `stn.cli._NAME`, which returns the exit code.
_SCAN_KEYS: list[type[Keys]] = [RegisterKeys, AlignKeys, ApplyKeys]
_SCAN_COMMANDS = [keys.command for keys in _SCAN_KEYS]
_KEY_CLASSES: list[type[Keys]] = [*COMMAND_KEYS.values(), *_SCAN_KEYS, CompareKeys]
_KEYS_BY_COMMAND = {keys.command: keys for keys in _KEY_CLASSES}
_COMMANDS = (*_help.COMMANDS, *_KEYS_BY_COMMAND)
_TRAINING_FUNCTIONS = {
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

    `sys.argv` is never modified, because Lightning uses it to launch its worker processes.
    """
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        with console(info_to_stderr=arguments[:1] == ["predict"]), _exiting_on_sigterm():
            return _dispatch(arguments)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader has closed the pipe, as in `stn list | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except MemoryError:
        is_scan_command = arguments[0] in _SCAN_COMMANDS
        advice = "crop the scans" if is_scan_command else "lower data.batch_size or data.image_size"
        print(f"error: out of memory; {advice}", file=sys.stderr)
        return 1
    except (InputError, OSError) as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        # If an OSError has no filename, `strerror` is its whole message. Print only that text,
        # without the "[Errno N]" prefix.
        omit_errno = isinstance(error, OSError) and error.strerror and not error.filename
        print(f"error: {error.strerror if omit_errno else error}", file=sys.stderr)  # type: ignore[union-attr]
        return 1


@contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """Raise SystemExit on SIGTERM, so that cleanup code runs and removes unfinished outputs."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextmanager
def _importing() -> Iterator[None]:
    """Pause the garbage collector during imports, and let it ignore their objects afterward.

    torch and Lightning create hundreds of thousands of objects that live until the process ends.
    The collector would scan them again and again during the imports, and once more at exit.
    """
    was_enabled, module_count = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        # Frozen objects are never collected, so don't freeze more each time a program calls `main`.
        if len(sys.modules) > module_count:
            gc.freeze()
        if was_enabled:
            gc.enable()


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
    is_scan_command = command in _SCAN_COMMANDS
    if {"-h", "--help"} & set(arguments) or (is_scan_command and len(arguments) == 1):
        print(
            inspect.getdoc(_KEYS_BY_COMMAND[command])
            if command in _KEYS_BY_COMMAND
            else _help.COMMANDS[command]
        )
        return 0
    if is_scan_command:
        return _run_scan_command(
            _KEYS_BY_COMMAND[command].parse(_KEYS_BY_COMMAND[command].read(arguments[1:]))
        )
    parser = _parser(command)
    options, unrecognized = parser.parse_known_intermixed_args(arguments[1:])
    if unrecognized:
        raise InputError(
            f"stn {command} does not take '{unrecognized[0]}'; write settings as key=value, "
            f"and see `stn {command} --help` for the keys"
        )
    # These imports are deferred so that each command loads only the modules that it uses.
    if command == "doctor":
        with _importing():
            from stn.cli._doctor import doctor

        return doctor()
    if command == "list":
        with _importing():
            from stn.cli._list import show

        show(options.kind, options.config_dir)
    elif command == "compare":
        with _importing():
            from stn.cli._compare import compare

        folders = [word for word in options.words if "=" not in word or os.path.isdir(word)]
        keys = CompareKeys.read([word for word in options.words if word not in folders])
        compare(folders, CompareKeys.parse(keys))
    elif getattr(options, "multirun", False):
        with _importing():
            from stn.cli._sweep import sweep

        sweep(options.overrides, options.config_dir, options.config_name)
    else:
        _run_hydra_command(command, options)
    return 0


def _parser(command: str) -> _Parser:
    parser = _Parser(prog=f"stn {command}", add_help=False, allow_abbrev=False)
    if command == "compare":
        parser.add_argument("words", nargs="+")
    if command == "list":
        parser.add_argument("kind", nargs="?")
    if command in (*_TRAINING_FUNCTIONS, "list"):
        parser.add_argument("--config-dir", "-cd")
    if command in _TRAINING_FUNCTIONS:
        parser.add_argument("overrides", nargs="*")
        parser.add_argument("--config-name", "-cn")
        parser.add_argument("--cfg", "-c", nargs="?", const="job", choices=["job"])
    if command == "train":
        parser.add_argument("--multirun", "-m", action="store_true")
    return parser


def _run_scan_command(keys: Keys) -> int:
    with _importing():
        from stn._base.devices import is_out_of_memory

        run = getattr(importlib.import_module(f"stn.cli._{keys.command}"), keys.command)
    try:
        return run(keys)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise MemoryError from error
        raise


def _run_hydra_command(command: str, options: argparse.Namespace) -> None:
    with _importing():
        import torch

        from stn import training
        from stn._automation.suggestions import suggested_before_reading
        from stn.backends._select import want_native_calls
        from stn.training._config.resolve import preview, resolve
        from stn.training._config.stored import to_yaml

    config = training.compose(
        options.overrides,
        command=command,
        config_dir=options.config_dir,
        config_name=options.config_name,
    )
    if options.cfg:
        shown = preview(config, suggested_before_reading(config)) if command == "train" else config
        print(to_yaml(shown), end="")
        return
    if command == "train":
        resolve(config)  # Report a misspelled key before the slow import of Lightning.
        # Start compiling the C++ extension in the background now, because the other CPU cores are
        # idle while Lightning is imported.
        want_native_calls(torch.device("cpu"))
    with _importing():
        run = getattr(training, _TRAINING_FUNCTIONS[command])
    run(config)
