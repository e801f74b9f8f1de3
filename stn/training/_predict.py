"""`stn predict`: labels for new pictures, with the training's own preprocessing."""

import itertools
import json
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

import stn.nn
from stn.data._arrays import ARRAY_SUFFIXES, read_unlabelled
from stn.data._errors import InputError, first_line
from stn.data._files import check_output, replacing, write_rows, write_table
from stn.data._folder import find_pictures
from stn.data._own import read_each, report_unreadable
from stn.data._pictures import decode, resize, to_tensor
from stn.data._preprocessing import Preprocessing, centre, fit_values, to_unit
from stn.geometry import MatrixMapping
from stn.training._checkpoint import Checkpoint
from stn.training._schema import Config, checked
from stn.training.loading import open_checkpoint, restore

log = logging.getLogger(__name__)


class _Sample(NamedTuple):
    path: str  # as the CSV file shows it
    name: str  # relative to the input
    image: Tensor


def predict(config: Mapping[str, Any]) -> list[tuple[Any, ...]]:
    """Write and return a row (path, label, confidence) per sample; (path, error) for registration.

    `config` comes from `compose(overrides, command="predict")`.
    """
    config = checked(config, "predict")
    source = Path(config["input"]).expanduser()
    if not source.exists():
        raise InputError(f"input={config['input']} does not exist")
    for key, suffixes in (("output", (".csv", ".txt")), ("transforms", (".jsonl",))):
        if config[key]:
            check_output(key, config[key], suffixes)
    checkpoint = open_checkpoint(config["checkpoint"])
    model: Any = restore(checkpoint, config["allow"])
    try:
        model.to(config["device"])
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"device={config['device']}: {first_line(error)}") from error

    samples = _read_array if source.suffix.lower() in ARRAY_SUFFIXES else _read_pictures
    stream = samples(source, checkpoint, config)
    rows: list[tuple[Any, ...]] = []
    with ExitStack() as files, torch.no_grad():
        transforms = None
        if config["transforms"]:
            scratch = files.enter_context(replacing(Path(config["transforms"]).expanduser()))
            transforms = files.enter_context(scratch.open("w", encoding="utf-8"))
        while batch := list(itertools.islice(stream, config["batch_size"])):
            inputs = torch.stack([sample.image for sample in batch]).to(config["device"])
            with stn.nn.record(model) as steps:
                outputs = model(inputs)
            if not steps and (transforms or config["straightened"]):
                raise InputError("transforms= and straightened= need a model with a transformer")
            results = _results(model, checkpoint, inputs, outputs)
            rows += [(sample.path, *result) for sample, result in zip(batch, results, strict=True)]
            if transforms:
                transforms.writelines(_transform_lines(batch, steps))
            if config["straightened"]:
                _save_straightened(batch, steps, Path(config["straightened"]).expanduser())

    is_registration = checkpoint["task"] == "registration"
    table = [("path", "error") if is_registration else ("path", "label", "confidence"), *rows]
    if config["output"]:
        write_table(Path(config["output"]).expanduser(), table)
        log.info("Wrote %s predictions to %s", f"{len(rows):,}", config["output"])
    else:
        write_rows(sys.stdout, table)
    return rows


def _fitting(checkpoint: Checkpoint) -> tuple[Preprocessing, Callable[[tuple[int, ...]], bool]]:
    """The preprocessing to the model's input, and which sizes are centred instead of resized.

    A model that saw 28x28 digits on a 42x42 canvas has never seen one stretched to fill it.
    """
    trained = Preprocessing.parse(**checkpoint["preprocessing"])
    channels, *size = checkpoint["input_shape"]
    target = replace(trained, channels=channels, image_size=tuple(size))
    return target, lambda given: given == trained.image_size and len(given) == len(size)


def _read_pictures(source: Path, checkpoint: Checkpoint, config: Config) -> Iterator[_Sample]:
    target, is_centred = _fitting(checkpoint)
    size = target.image_size or ()
    if target.channels not in (1, 3) or len(size) != 2:
        raise InputError(
            f"the model takes samples of shape {checkpoint['input_shape']}, which pictures cannot "
            "give; use a .npy array as input"
        )

    def read(path: str) -> Tensor:
        image = decode(path, max(size))
        image = image if is_centred(image.size[::-1]) else resize(image, target)
        return centre(to_unit(to_tensor(image, target.channels))[None], size)[0]

    paths = find_pictures(source) if source.is_dir() else [source]
    problems = []
    for path, image in zip(paths, read_each(read, list(map(str, paths))), strict=True):
        if isinstance(image, InputError):
            problems.append(str(image))
        elif config["skip_unreadable"] or not problems:
            name = path.relative_to(source).as_posix() if source.is_dir() else path.name
            yield _Sample(str(path), name, image)
    report_unreadable(problems, len(paths), config["skip_unreadable"], "skip_unreadable")


def _read_array(source: Path, checkpoint: Checkpoint, config: Config) -> Iterator[_Sample]:
    target, is_centred = _fitting(checkpoint)
    size = target.image_size or ()
    layout = config["layout"] or checkpoint["config"]["data"].get("layout")
    images = read_unlabelled(source, replace(target, image_size=None), layout, len(size))
    for chunk in images.chunks():
        batch = to_unit(images[chunk])
        if not is_centred(tuple(batch.shape[2:])):
            batch = fit_values(batch.numpy(), replace(target, value_range=None))
        for index, image in zip(chunk.tolist(), centre(batch, size), strict=True):
            yield _Sample(f"{source}[{index}]", f"{source.stem}_{index}", image)


def _results(
    model: Any, checkpoint: Checkpoint, inputs: Tensor, outputs: Tensor
) -> list[tuple[Any, ...]]:
    if checkpoint["task"] == "registration":
        return [(round(error, 6),) for error in model.scores(inputs, outputs)["error"].tolist()]
    # A sequence's labels are joined by spaces, and its confidence is that of all being right.
    confidences, labels = outputs.softmax(-1).view(len(outputs), -1, outputs.shape[-1]).max(-1)
    names = checkpoint["class_names"]
    return [
        (" ".join(names[label] for label in sequence), round(confidence, 6))
        for sequence, confidence in zip(labels.tolist(), confidences.prod(1).tolist(), strict=True)
    ]


def _transform_lines(batch: list[_Sample], steps: list[stn.nn.Step]) -> Iterator[str]:
    described = [
        ("matrix", step.mapping.matrix)
        if isinstance(step.mapping, MatrixMapping)
        else ("grid", step.mapping.grid(step.output.shape[2:]))
        for step in steps
    ]
    for i, sample in enumerate(batch):
        transforms = [
            {kind: values[i].double().round(decimals=6).tolist()} for kind, values in described
        ]
        yield json.dumps({"path": sample.path, "transforms": transforms}) + "\n"


def _save_straightened(batch: list[_Sample], steps: list[stn.nn.Step], folder: Path) -> None:
    for number, step in enumerate(steps, start=1):
        is_picture = step.output.ndim == 4 and step.output.shape[1] in (1, 3)
        # The source's own suffix stays, so that a.jpg and a.png don't share an output.
        suffix = (f".{number}" if len(steps) > 1 else "") + (".png" if is_picture else ".npy")
        for sample, image in zip(batch, step.output.cpu(), strict=True):
            path = folder / (sample.name + suffix)
            path.parent.mkdir(parents=True, exist_ok=True)
            if is_picture:
                pixels = (image.clamp(0, 1) * 255).round().byte().movedim(0, -1).squeeze(-1)
                Image.fromarray(pixels.contiguous().numpy()).save(path)
            else:
                np.save(path, image.numpy())
