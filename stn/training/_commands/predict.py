"""`stn predict`, which runs a model on new images, preprocessed as in training."""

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
from stn._base.devices import without_tf32
from stn._base.errors import InputError, first_line
from stn._base.files import write_rows, write_table
from stn._base.memory import require_memory
from stn._base.outputs import Outputs, files_in, output_file
from stn._checkpoints.format import Checkpoint
from stn._checkpoints.header import with_saved_range
from stn._checkpoints.opening import open_checkpoint, restore_network_and_task
from stn.data.collect import CollectOptions, collect
from stn.data.collection import RootSamples
from stn.data.preprocessing import Preprocessing, to_unit
from stn.data.sources import list_unlabeled
from stn.data.sources.files import Files
from stn.geometry import MatrixMapping
from stn.models._wrappers import Upright
from stn.tasks import Sample, Task
from stn.training._config.command_keys import Predict

log = logging.getLogger(__name__)

_LONGEST_NAME = 255  # the longest file name on nearly every file system, in bytes
# All images are decoded and checked before any prediction is made. The decoded images are kept in a
# cache of this many megabytes. Once it is full, the remaining images must be decoded a second time
# for the prediction.
_CACHE_MB = 512


def predict(config: Mapping[str, Any]) -> list[tuple[Any, ...]]:
    """Run a checkpoint's model on new images, and write the predictions as CSV.

    The rows go to the file named by `output`, or are printed if `output` is not set.

    Args:
        config: The result of `compose(overrides, command="predict")`.

    Returns:
        One tuple per sample, with the sample's path and then the task's columns, such as the label
        and the confidence.

    Raises:
        InputError: If a setting, the checkpoint or an image is invalid, or if an output file exists
            and `overwrite` is not set.

    Examples:
        >>> from stn.training import compose, predict
        >>> config = compose(["checkpoint=my_run", "input=new_photos"], command="predict")
        >>> rows = predict(config)  # doctest: +SKIP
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
    model, task = restore_network_and_task(checkpoint, settings.allow)
    try:
        model.to(settings.device)
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"device={settings.device}: {first_line(error)}") from error

    straightened_size = _straightened_size(settings, len(checkpoint["input_shape"]) - 1)
    part = _read_inputs(source, checkpoint, settings)
    samples, rows, store = _samples_with_paths(part), [], part.samples.store
    results = Outputs(settings.overwrite, store.paths if isinstance(store, Files) else [source])
    size, folder = (
        1 if straightened_size else settings.batch_size,
        Path(settings.output_dir).expanduser(),
    )
    views_folder = Path(settings.straightened or "").expanduser()
    with ExitStack() as files, torch.no_grad(), without_tf32():
        # Write into temporary folders. The files are moved into place once all are complete.
        if output:
            table_scratch = files.enter_context(results.writing(output.parent))
        if transforms:
            path = files.enter_context(results.writing(transforms.parent)) / transforms.name
            lines = files.enter_context(path.open("w", encoding="utf-8"))
        if settings.straightened:
            views_scratch = files.enter_context(results.writing(views_folder))
        task_scratch = files.enter_context(results.writing(folder))
        for start in range(0, len(samples), size):
            batch = samples[start : start + size]
            inputs = to_unit(part.decode(range(start, start + len(batch)))[0]).to(settings.device)
            with stn.nn.record(model) as steps:
                outputs = model(inputs)
            if not steps and (transforms or settings.straightened):
                raise InputError(
                    "transforms= and straightened= need a model with a transformer "
                    "(stn.nn.SpatialTransformer), and this model has none; leave out both options"
                )
            columns, predictions = _prediction_rows(
                settings, task, inputs, outputs, batch, task_scratch
            )
            if isinstance(model, Upright):
                columns.append("angle")
                for row, angle in zip(predictions, _angles(steps[0]), strict=True):
                    row.append(angle)
            for sample, row in zip(batch, predictions, strict=True):
                rows.append(
                    (sample.where, *(_with_final_path(cell, task_scratch, folder) for cell in row))
                )
            if transforms or settings.straightened:
                steps = task.saved_warps(inputs, steps)
            if transforms:
                lines.writelines(_transform_lines(batch, steps))
            if settings.straightened:
                views = [
                    _resample_glimpse(s, part, start, inputs, straightened_size)
                    if straightened_size
                    else s.output
                    for s in steps
                ]
                _save_straightened(batch, views, views_scratch)
            # Fail early if an output file already exists. This check can't run before the loop,
            # because the file names depend on the results of the first batch.
            if start == 0:
                results.check(folder / name for name in files_in(task_scratch))
                if settings.straightened:
                    results.check(_view_paths(samples, views, views_folder))
        table = [("path", *columns), *rows]
        if output:
            write_table(table_scratch / output.name, table)
    if output:
        log.info("Wrote %s predictions to %s", f"{len(rows):,}", settings.output)
    else:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(newline="")  # otherwise Windows would double the line endings
        write_rows(sys.stdout, table)
    return rows


def _prediction_rows(
    settings: Predict,
    task: Task,
    inputs: Tensor,
    outputs: Tensor,
    batch: list[Sample],
    folder: Path,
) -> tuple[list[str], list[list[Any]]]:
    """Return the column names, and one row of predictions for each sample of the batch."""
    columns = list(task.columns)
    rows = [list(row) for row in task.predict(inputs, outputs, batch, folder)]
    if settings.min_confidence:
        if "confidence" not in columns:
            raise InputError(
                "min_confidence= needs a task that gives a confidence, and this task gives only "
                f"{columns}; leave out min_confidence="
            )
        for row in rows:
            if row[columns.index("confidence")] < settings.min_confidence:
                row[0] = ""
    if settings.top_k > 1:
        alternatives = task.alternatives(outputs, settings.top_k - 1)
        ranks = range(2, 2 + len(alternatives[0]))
        columns += [f"{name}_{rank}" for rank in ranks for name in task.columns]
        for row, others in zip(rows, alternatives, strict=True):
            row += [cell for other in others for cell in other]
    return columns, rows


def _angles(step: stn.nn.Step) -> list[float]:
    """Return the model's estimate of each image's rotation away from upright, in degrees."""
    degrees = step.layer.localizer(step.guide).rad2deg().tolist()
    return [round(angle, 1) + 0.0 for angle in degrees]  # adding 0.0 turns -0.0 into 0.0


def _read_inputs(source: Path, checkpoint: Checkpoint, settings: Predict) -> RootSamples:
    trained = with_saved_range(
        checkpoint["data"], Preprocessing.parse(**checkpoint["preprocessing"])
    )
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
        # A distortion can make the model's input larger than the training images, as when 28x28
        # digits are placed on a 42x42 canvas. If a new image has the size of the training images
        # (28x28), pad it instead of enlarging it. The model never saw a digit that fills 42x42.
        unscaled_size=trained.image_size,
    )
    axes = settings.layout or checkpoint["config"].get("data", {}).get("layout")
    scan_options = CollectOptions(
        _CACHE_MB, 1, settings.skip_unreadable, is_training=False, find_duplicates=False, prefix=""
    )
    return collect(
        list_unlabeled(source, axes, checkpoint["input_shape"]), {}, target, scan_options
    ).parts[0]


def _samples_with_paths(part: RootSamples) -> list[Sample]:
    """Return the samples, with each one's `where` set to its path as shown in the output CSV."""
    store, source = part.samples.store, part.samples.source
    return [
        sample._replace(where=store.paths[i] if isinstance(store, Files) else f"{source}[{i}]")
        for i, sample in enumerate(part.samples)
    ]


def _with_final_path(cell: Any, scratch: Path, folder: Path) -> Any:
    """If `cell` is a path in the temporary folder `scratch`, return the same path in `folder`.

    Any other value is returned unchanged.
    """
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
        raise InputError(
            f"straightened_size={given} requires straightened=FOLDER, and the size must be one "
            f"number or a list of {ndim} numbers"
        )
    require_memory(64 * math.prod(size), f"straightened_size={given}", "choose a smaller size")
    return size


def _resample_glimpse(
    step: stn.nn.Step, part: RootSamples, index: int, inputs: Tensor, size: tuple[int, ...]
) -> Tensor:
    """Return the spatial transformer's output for one sample, resampled at `size`.

    If the transformer's input was the whole image, sample from the original file at its full
    resolution. Otherwise, sample from the transformer's input.
    """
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
    """Yield a file path for each sample's output from each spatial transformer.

    `views` holds one batch of outputs per transformer. All paths for the first transformer come
    first, then all paths for the second, and so on.
    """
    for number, view in enumerate(views, start=1):
        # Append `suffix` to the input's whole file name, including its extension. The inputs a.jpg
        # and a.png then get different output files.
        suffix = (f".{number}" if len(views) > 1 else "") + (".png" if _is_image(view) else ".npy")
        yield from (_shorten_name(folder / (sample.name + suffix), suffix) for sample in samples)


def _save_straightened(batch: list[Sample], views: list[Tensor], folder: Path) -> None:
    images = [image for view in views for image in view.cpu()]
    for path, image in zip(_view_paths(batch, views, folder), images, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".png":
            pixels = (image.clamp(0, 1) * 255).round().byte().movedim(0, -1).squeeze(-1)
            Image.fromarray(pixels.contiguous().numpy()).save(path)
        else:
            np.save(path, image.numpy())


def _shorten_name(path: Path, suffix: str) -> Path:
    """Shorten a file name that is too long, and end it with a hash so that it stays unique."""
    name = os.fsencode(path.name)
    if len(name) <= _LONGEST_NAME:
        return path
    end = f"~{hashlib.sha256(name).hexdigest()[:8]}{suffix}"
    return path.with_name(name[: _LONGEST_NAME - len(end)].decode(errors="ignore") + end)
