"""`stn eval`, which computes a checkpoint's metrics and writes its task's report."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from stn._base.builtins import to_builtins
from stn._base.errors import InputError
from stn._base.outputs import Outputs
from stn._checkpoints.format import Checkpoint
from stn._checkpoints.opening import allowed_factory, open_checkpoint, restore_network_and_task
from stn.data.sources import source_named
from stn.data.spec import CommonKeys, DataSpec
from stn.data.splits.cut import LEFT_OUT
from stn.nn import SpatialTransformer
from stn.tasks import Task
from stn.training._config.compose import with_changes
from stn.training._config.schema import PATH_KEYS, Config, Eval
from stn.training._loop.collector import Collector
from stn.training._loop.datamodule import Loaders
from stn.training._loop.learner import Learner
from stn.training._loop.task_data import TaskData
from stn.training._loop.trainer import is_pretrained, make_trainer, quiet_lightning
from stn.training._run.folder import SUMMARY, holds_run, new_folder
from stn.training._run.summary import (
    describe_setup,
    format_metrics,
    prefixed,
    write_summary,
)
from stn.training.prepare import to_channels_last
from stn.training.watch._warps import save_preview

log = logging.getLogger(__name__)

_WARPS = "warps.png"


def evaluate(config: Mapping[str, Any]) -> dict[str, Any]:
    """Evaluate a checkpoint on one split of a data set, and write a report.

    Args:
        config: The result of `compose(overrides, command="eval")`.

    Returns:
        The contents of the report's `summary.json`.

    Raises:
        InputError: If a setting, the checkpoint or the data is invalid, or if an output file exists
            and `overwrite` is not set.

    Examples:
        >>> from stn.training import compose, evaluate
        >>> config = compose(["checkpoint=my_run", "split=val"], command="eval")
        >>> summary = evaluate(config)  # doctest: +SKIP
    """
    settings = Eval.parse(to_builtins(config))
    checkpoint = open_checkpoint(settings.checkpoint)
    model, task = restore_network_and_task(checkpoint, settings.allow)
    section = _data_section(checkpoint, settings.data, settings.allow)
    torch.manual_seed(settings.seed)
    with quiet_lightning():
        trainer = make_trainer(
            settings.trainer, is_pretrained(checkpoint["config"].get("model", {}))
        )
        outputs = Outputs(settings.overwrite, _input_paths(settings, section))
        folder = Path(settings.output_dir).expanduser() if settings.output_dir else None
        if folder is not None and trainer.is_global_zero:
            if holds_run(folder):
                raise InputError(
                    f"{folder} holds a run, and the report would replace that run's {SUMMARY}; "
                    "set output_dir to a subfolder"
                )
            outputs.check(folder / name for name in (SUMMARY, _WARPS, *task.report_files))
        if checkpoint["config"].get("channels_last"):
            to_channels_last(model, trainer.strategy.root_device)
        data = _read_data(checkpoint, section, settings, task)
        learner, collector = (
            Learner(model, {"data": section}, task=task),
            Collector(data, settings.mistakes),
        )
        trainer.callbacks.append(collector)  # type: ignore[attr-defined]
        trainer.test(learner, datamodule=Loaders(data), verbose=False)
    if "test" not in learner.metrics:
        raise InputError("trainer.limit_test_batches leaves no batch to evaluate; raise that limit")

    metrics, split = learner.metrics["test"], data.test_split
    prefix = "test" if split == "all" else split
    summary = {
        **prefixed(prefix, metrics),
        "split": split,
        "checkpoint": settings.checkpoint,
        "data": data.collection.source,
        "left_out_samples": len(data.splits.get(LEFT_OUT, ())),
        **describe_setup(task, trainer.strategy.root_device),
    }
    if trainer.is_global_zero:
        folder = folder or new_folder("eval")
        log.info("Data: %s, split '%s'", data.collection.source, split)
        log.info("%s samples: %s", f"{metrics['samples']:,}", format_metrics(metrics))
        task_summary = task.summarize(collector.results, None) if task.has_summary else {}
        summary |= {f"{prefix}_{name}": value for name, value in task_summary.items()}
        with outputs.writing(folder) as scratch:
            summary |= task.report(collector.results, scratch) or {}
            if any(isinstance(layer, SpatialTransformer) for layer in model.modules()):
                save_preview(model, data.preview(16, split)[0], scratch / _WARPS)
            summary["output_dir"] = str(folder.resolve())
            write_summary(scratch, summary)
        log.info("The report is in %s", folder)
    return summary


def _input_paths(settings: Eval, section: Config) -> list[str]:
    paths = (section.get(key.removeprefix("data.")) for key in PATH_KEYS)
    return [settings.checkpoint, *(path for path in paths if isinstance(path, str))]


def _read_data(checkpoint: Checkpoint, section: Config, settings: Eval, task: Task) -> TaskData:
    stored, same_root = checkpoint["data"], not settings.data.keys() & {"name", "root"}
    reading = dict(stored["reading"])
    reading["inferred_range"] &= settings.data.get("value_range") is None
    spec, stored = DataSpec.parse(section, "data."), {**stored, "reading": reading}
    data = TaskData.for_scoring(spec, task, stored, settings.split, same_root)
    if data.input_shape != checkpoint["input_shape"]:
        raise InputError(
            f"the model takes samples of shape {checkpoint['input_shape']}, but the data gives "
            f"{data.input_shape}; check data.distortion, which can change the shape"
        )
    return data


def _data_section(checkpoint: Checkpoint, changes: Config, allow: list[str]) -> Config:
    """Return the checkpoint's data settings with the user's changes applied.

    The preprocessing settings stay as they were in training.
    """
    stored = checkpoint["config"].get("data", {})
    if changes.keys() >= CommonKeys.model_fields.keys():  # the user chose a data set with data=NAME
        section = dict(changes)
        # A data set without an `image_size` key cannot be resized to the model's input size. For
        # such a data set, apply the distortion from training, which gives samples of that size.
        # Don't do this if the user has chosen a distortion.
        if "image_size" not in section and section["distortion"] == {"name": None}:
            section["distortion"] = stored.get("distortion")
        if section.get("target_columns", ()) is None and not section.get("label_column"):
            section["target_columns"] = stored.get("target_columns")
    elif "name" not in stored:
        raise InputError("the checkpoint names no data set; give one with data=NAME data.root=PATH")
    else:
        if "." in stored["name"] and "name" not in changes:
            allowed_factory("data.name", stored["name"], allow)
        # If the user gives a new `data.root`, drop the other saved paths and the `strict` setting,
        # because they apply only to the data that was used in training.
        if "root" in changes:
            stored = {
                key: None if key.endswith(("_root", "image_dir")) else v
                for key, v in stored.items()
                if key != "strict"
            }
        # A checkpoint may be untrusted, so don't download from its URLs unless the user asks.
        section = with_changes(
            {**stored, "download": False} if "download" in stored else stored, changes
        )
    trained = checkpoint["preprocessing"]
    no_distortion = (None, "none", {"name": None}, {"name": "none"})
    if section.get("distortion") in no_distortion and stored.get("distortion") not in no_distortion:
        channels, *size = checkpoint["input_shape"]
        trained = {**trained, "channels": channels, "image_size": size}
    keys = set(source_named(section["name"]).keys)
    keys -= {key for key in ("value_range", "form") if changes.get(key)}
    return section | {key: value for key, value in trained.items() if key in keys}
