"""`stn predict`: answers for new pictures, with the training's own preprocessing."""

import hashlib
import io
import json
import logging
import math
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

import stn.functional as SF
import stn.nn
from stn._base.builtins import to_builtins
from stn._base.errors import InputError, first_line
from stn._base.files import write_rows, write_table
from stn._base.memory import require_memory
from stn._base.outputs import Outputs, files_in, output_file
from stn._checkpoints.format import Checkpoint
from stn._checkpoints.header import reading_of
from stn._checkpoints.opening import open_checkpoint, restore_parts
from stn.data.collect import Scan, collect
from stn.data.collection import Part
from stn.data.preprocessing import Preprocessing, to_unit
from stn.data.sources import list_unlabelled
from stn.data.sources.files import Files
from stn.geometry import MatrixMapping
from stn.models._wrappers import Upright
from stn.tasks import Sample, Task
from stn.training._config.command_keys import Predict

log = logging.getLogger(__name__)

_LONGEST_NAME = 255  # bytes, on nearly every file system
_CACHE_MB = 512  # more is decoded a second time, after all has been checked


def predict(config: Mapping[str, Any]) -> list[tuple[Any, ...]]:
    """Write and return a row per sample: its path, then the task's columns.

    `config` comes from `compose(overrides, command="predict")`.
    """
    settings = Predict.parse(to_builtins(config))
    source = Path(settings.input).expanduser()
    if not source.exists():
        raise InputError(f"input={settings.input} does not exist")
    output = settings.output and output_file("output", settings.output, (".csv", ".txt"))
    transforms = settings.transforms and output_file("transforms", settings.transforms, (".jsonl",))
    named_files = [path for path in (output, transforms) if path]
    Outputs(settings.overwrite, [source, settings.checkpoint]).check(named_files)
    checkpoint = open_checkpoint(settings.checkpoint)
    model, task = restore_parts(checkpoint, settings.allow)
    try:
        model.to(settings.device)
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"device={settings.device}: {first_line(error)}") from error

    large = _straightened_size(settings, len(checkpoint["input_shape"]) - 1)
    part = _read(source, checkpoint, settings)
    samples, rows, store = _shown(part), [], part.samples.store
    results = Outputs(settings.overwrite, store.paths if isinstance(store, Files) else [source])
    size, folder = 1 if large else settings.batch_size, Path(settings.output_dir).expanduser()
    views_folder = Path(settings.straightened or "").expanduser()
    with ExitStack() as files, torch.no_grad():
        # Until all is done, files go to scratch folders.
        if output:
            for_table = files.enter_context(results.writing(output.parent))
        if transforms:
            path = files.enter_context(results.writing(transforms.parent)) / transforms.name
            lines = files.enter_context(path.open("w", encoding="utf-8"))
        if settings.straightened:
            for_views = files.enter_context(results.writing(views_folder))
        for_task = files.enter_context(results.writing(folder))
        for start in range(0, len(samples), size):
            batch = samples[start : start + size]
            inputs = to_unit(part.decode(range(start, start + len(batch)))[0]).to(settings.device)
            with stn.nn.record(model) as steps:
                outputs = model(inputs)
            if not steps and (transforms or settings.straightened):
                raise InputError("transforms= and straightened= need a model with a transformer")
            columns, answers = _answers(settings, task, inputs, outputs, batch, for_task)
            if isinstance(model, Upright):
                columns.append("angle")
                for row, angle in zip(answers, _angles(steps[0]), strict=True):
                    row.append(angle)
            for sample, row in zip(batch, answers, strict=True):
                rows.append((sample.where, *(_moved(cell, for_task, folder) for cell in row)))
            if transforms:
                lines.writelines(_transform_lines(batch, steps))
            if settings.straightened:
                views = [
                    _resampled(s, part, start, inputs, large) if large else s.output for s in steps
                ]
                _save_straightened(batch, views, for_views)
            if start == 0:  # the first batch shows what the other files will be called
                results.check(folder / name for name in files_in(for_task))
                if settings.straightened:
                    results.check(_view_paths(samples, views, views_folder))
        table = [("path", *columns), *rows]
        if output:
            write_table(for_table / output.name, table)
    if output:
        log.info("Wrote %s predictions to %s", f"{len(rows):,}", settings.output)
    else:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(newline="")  # or Windows would double the line ends
        write_rows(sys.stdout, table)
    return rows


def _answers(
    settings: Predict,
    task: Task,
    inputs: Tensor,
    outputs: Tensor,
    batch: list[Sample],
    folder: Path,
) -> tuple[list[str], list[list[Any]]]:
    """The headings, and a row for each sample of a batch."""
    columns = list(task.columns)
    rows = [list(row) for row in task.predict(inputs, outputs, batch, folder)]
    if settings.min_confidence:
        if "confidence" not in columns:
            raise InputError("min_confidence= is for a task that gives a confidence")
        for row in rows:
            if row[columns.index("confidence")] < settings.min_confidence:
                row[0] = ""
    if settings.top_k > 1:
        alternatives = task.alternatives(outputs, settings.top_k - 1)
        places = range(2, 2 + len(alternatives[0]))
        columns += [f"{name}_{place}" for place in places for name in task.columns]
        for row, others in zip(rows, alternatives, strict=True):
            row += [cell for other in others for cell in other]
    return columns, rows


def _angles(step: stn.nn.Step) -> list[float]:
    """How far each image of the step was rotated from upright, in degrees."""
    degrees = step.layer.localizer(step.guide).rad2deg().tolist()
    return [round(angle, 1) + 0.0 for angle in degrees]  # adding 0.0 turns -0.0 into 0.0


def _read(source: Path, checkpoint: Checkpoint, settings: Predict) -> Part:
    trained = reading_of(checkpoint["data"], Preprocessing.parse(**checkpoint["preprocessing"]))
    (channels, *size), given = (
        checkpoint["input_shape"],
        Preprocessing.parse(value_range=settings.value_range).value_range,
    )
    inferred = trained.reading.inferred_range and not given
    target = replace(
        trained,
        channels=channels,
        image_size=tuple(size),
        value_range=given or trained.value_range,
        form=settings.form or trained.form,
        reading=trained.reading._replace(inferred_range=inferred),
        # A model that saw 28x28 digits on a 42x42 canvas has never seen one stretched to fill it.
        unscaled_size=trained.image_size,
    )
    axes = settings.layout or checkpoint["config"].get("data", {}).get("layout")
    scan = Scan(_CACHE_MB, 1, settings.skip_unreadable, learns=False, traces=False, prefix="")
    return collect(
        list_unlabelled(source, axes, checkpoint["input_shape"]), {}, target, scan
    ).parts[0]


def _shown(part: Part) -> list[Sample]:
    """The samples, each with the path that the CSV file shows as its `where`."""
    store, source = part.samples.store, part.samples.source
    return [
        sample._replace(where=store.paths[i] if isinstance(store, Files) else f"{source}[{i}]")
        for i, sample in enumerate(part.samples)
    ]


def _moved(cell: Any, scratch: Path, folder: Path) -> Any:
    """A cell that names one of the task's files must name it where it ends up."""
    is_path = isinstance(cell, str | Path) and Path(cell).is_relative_to(scratch)
    return str(folder / Path(cell).relative_to(scratch)) if is_path else cell


def _transform_lines(batch: list[Sample], steps: list[stn.nn.Step]) -> Iterator[str]:
    described = [
        ("matrix", step.mapping.matrix)
        if isinstance(step.mapping, MatrixMapping)
        else ("grid", step.mapping.grid(step.output.shape[2:]))
        for step in steps
    ]
    for i, sample in enumerate(batch):
        transforms = [
            {kind: values[i].cpu().double().round(decimals=6).tolist()}
            for kind, values in described
        ]
        yield json.dumps({"path": sample.where, "transforms": transforms}) + "\n"


def _straightened_size(settings: Predict, ndim: int) -> tuple[int, ...] | None:
    if (given := settings.straightened_size) is None:
        return None
    size = tuple(given) if isinstance(given, list) else (given,) * ndim
    if not settings.straightened or len(size) != ndim:
        raise InputError(f"straightened_size goes with straightened=, and has 1 or {ndim} sides")
    require_memory(64 * math.prod(size), f"straightened_size={given}", "lower it")
    return size


def _resampled(
    step: stn.nn.Step, part: Part, index: int, inputs: Tensor, size: tuple[int, ...]
) -> Tensor:
    """One sample's glimpse at another size, from its file if the step looked at all of that."""
    samples = part.samples
    if not isinstance(samples.store, Files) or step.input is not inputs or samples.view is None:
        return step.mapping.sample(step.input, size)
    whole = replace(part.preprocessing, channels=None, image_size=None)
    original = to_unit(samples.store.decode([index], whole).tensor(whole))
    grid = step.mapping.grid(size, step.layer.align_corners).cpu()
    return SF.grid_sample(
        original, samples.view(samples.sizes[index]).to_input(grid), antialias=True
    )


def _is_image(view: Tensor) -> bool:
    return view.ndim == 4 and view.shape[1] in (1, 3)


def _view_paths(samples: list[Sample], views: list[Tensor], folder: Path) -> Iterator[Path]:
    """The files of the first transformer's output for each sample, then the second's, and so on."""
    for number, view in enumerate(views, start=1):
        # The source's own suffix stays, so that a.jpg and a.png don't share an output.
        suffix = (f".{number}" if len(views) > 1 else "") + (".png" if _is_image(view) else ".npy")
        yield from (_shortened(folder / (sample.name + suffix), suffix) for sample in samples)


def _save_straightened(batch: list[Sample], views: list[Tensor], folder: Path) -> None:
    images = [image for view in views for image in view.cpu()]
    for path, image in zip(_view_paths(batch, views, folder), images, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".png":
            pixels = (image.clamp(0, 1) * 255).round().byte().movedim(0, -1).squeeze(-1)
            Image.fromarray(pixels.contiguous().numpy()).save(path)
        else:
            np.save(path, image.numpy())


def _shortened(path: Path, suffix: str) -> Path:
    """A name that is too long ends in a digest of itself instead, so that it stays its own."""
    name = os.fsencode(path.name)
    if len(name) <= _LONGEST_NAME:
        return path
    end = f"~{hashlib.sha256(name).hexdigest()[:8]}{suffix}"
    return path.with_name(name[: _LONGEST_NAME - len(end)].decode(errors="ignore") + end)
