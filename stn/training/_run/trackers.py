"""Opens the loggers of experiment trackers, such as MLflow and Weights & Biases.

If a logger fails during training, the training continues without that logger.
"""

import functools
import hashlib
import importlib
import inspect
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger, MLFlowLogger, TensorBoardLogger, WandbLogger
from lightning.pytorch.loggers.logger import DummyLogger

from stn._base.errors import InputError, first_line
from stn._base.logs import logging_at
from stn._base.redaction import without_secrets
from stn.training._loop.plugins import Options, check_target, instantiate

log = logging.getLogger(__name__)

TENSORBOARD = {
    "_target_": "lightning.pytorch.loggers.TensorBoardLogger",
    "default_hp_metric": False,
}
_WRITE_METHODS = (
    "log_metrics",
    "log_hyperparams",
    "log_graph",
    "after_save_checkpoint",
    "save",
    "finalize",
)


@contextmanager
def open_logger(
    section: Options, folder: Path, run_ids: dict[str, str], *, required: bool
) -> Iterator[Logger]:
    """Yield the logger that a config section describes, set up to write into `folder`.

    If `run_ids` has an ID for this logger, the experiment tracker continues its run with that ID.
    If the logger fails to start and `required` is true, an `InputError` is raised. If it fails to
    start and `required` is false, a dummy logger is yielded.
    """
    name, logger = section["_target_"], DummyLogger()
    options = _defaults(check_target("logger", section, Logger), section, folder, run_ids.get(name))
    options |= {key: value for key, value in section.items() if value is not None}
    try:
        with logging_at(logging.WARNING, "mlflow", "alembic"):
            opened = instantiate("logger", options)
            # Read `experiment` now, because that makes the logger connect to its tracker.
            experiment = getattr(opened, "experiment", None)
        logger = _tolerate_failures(opened)
    except Exception as error:
        if required:
            cause = without_secrets(first_line(error))
            raise InputError(f"logger {name} cannot start: {cause}") from error
        _warn_of_failure(name, error)
    if isinstance(logger, MLFlowLogger | WandbLogger):
        run_ids[name] = str(logger.version)
    exit_code = 1
    try:
        yield logger
        exit_code = 0
    finally:
        # Finish the Weights & Biases run. Otherwise, the next job of a sweep would log to it too.
        if isinstance(logger, WandbLogger):
            with suppress(Exception):
                experiment.finish(exit_code=exit_code)  # type: ignore[union-attr]


def _defaults(make: Any, section: Options, folder: Path, run_id: str | None) -> dict[str, Any]:
    kind = make if isinstance(make, type) else object
    if issubclass(kind, MLFlowLogger):
        uri = importlib.import_module("mlflow").get_tracking_uri()
        return {"run_name": folder.name, "run_id": run_id, "tracking_uri": uri}
    defaults: dict[str, Any] = {}
    if "save_dir" in inspect.signature(make).parameters:
        defaults["save_dir"] = str(folder)
    if issubclass(kind, TensorBoardLogger) and section.get("save_dir") is None:
        defaults |= {"name": "", "version": "tensorboard"}
    if issubclass(kind, WandbLogger):
        defaults |= {"name": folder.name, "id": run_id}
    return defaults


def _tolerate_failures(logger: Any) -> Any:
    """Patch the logger so that its first failure gives a warning and turns the logger off.

    The methods are replaced in place, without a wrapper object, because callbacks check the
    logger's class.
    """
    failures: list[Exception] = []

    def guarded(method: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        try:
            if not failures:
                method(*args, **kwargs)
        except Exception as error:  # each tracker's client raises different exception types
            failures.append(error)
            _warn_of_failure(type(logger).__name__, error)

    if isinstance(logger, MLFlowLogger):
        logger.log_metrics = functools.partial(_log_to_mlflow, logger.log_metrics)  # type: ignore[method-assign]
    for name in _WRITE_METHODS:
        setattr(logger, name, functools.partial(guarded, getattr(logger, name)))
    return logger


def _warn_of_failure(name: str, error: Exception) -> None:
    cause = without_secrets(first_line(error))
    log.warning(
        "%s has failed (%s). Training goes on without it; metrics.csv is still written", name, cause
    )


def _log_to_mlflow(
    write: Callable[..., None], metrics: Mapping[str, Any], step: Any = None
) -> None:
    write({_mlflow_name(name): value for name, value in metrics.items()}, step)


def _mlflow_name(name: str) -> str:
    """Return a metric name that MLflow accepts, with unsupported characters encoded as `uXXXX`.

    Without this encoding, Lightning would drop non-ASCII characters. Some dots and slashes are
    encoded too, because MLflow treats a name as a relative path, and rejects names such as "/a" or
    "a/../b".
    """
    unsupported = r"[^A-Za-z0-9_/. -]|(?<![^/])[./]|/$"
    plain = re.sub(unsupported, lambda found: f"u{ord(found[0]):04X}", name)
    return (
        plain if len(plain) <= 250 else plain[:240] + hashlib.sha256(plain.encode()).hexdigest()[:8]
    )
