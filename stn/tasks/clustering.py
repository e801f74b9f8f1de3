"""The clustering task, which sorts unlabeled images into groups and aligns them."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import stn.functional as SF
from stn._base.errors import InputError, list_briefly
from stn._base.files import save_figure, write_table
from stn.data import readers
from stn.data.names import normalized_name
from stn.data.preprocessing import Preprocessing, to_unit
from stn.data.samples import Sample, Samples
from stn.data.sources.folder import find_samples
from stn.models._prototypes import Prototypes
from stn.nn import Step
from stn.tasks._figures import _to_image, displayable_names, families_for
from stn.tasks._labels import class_indices_of, labels_to_indices
from stn.tasks._matching import matched_total, normalized_mutual_information
from stn.tasks.base import Results, Task

log = logging.getLogger(__name__)

_DEFAULT_COUNT = 10
# A sample of the training images initializes the prototypes, and is shown in the run's figure.
# Batches are added to the sample until it has this many images, or this many pixel values.
_SAMPLE_IMAGES, _SAMPLE_VALUES = 2048, 2**24
_THUMBNAIL_SIDE = 48
_MEMBERS_SHOWN, _CLUSTERS_SHOWN = 10, 100
_FIGURE = "prototypes.png"


class Clustering(Task):
    """Clustering: assigning each image to the nearest of several learned prototypes.

    The model is `prototypes`, which returns distances of shape (N, clusters). The loss is the mean
    distance to the nearest prototype, and it also selects the best checkpoint. If the data has
    labels, they are used only for the metrics `accuracy` and `nmi` (normalized mutual information).

    Args:
        examples: A folder with one image per class, such as `cat.png` or `cat/1.png`. These images
            initialize the prototypes and name the clusters. By default, the clusters are numbered.

    Examples:
        >>> import torch
        >>> import stn
        >>> distances = torch.tensor([[0.25, 1.0], [1.0, 0.75]])
        >>> stn.tasks.Clustering().loss(torch.zeros(2, 1, 8, 8), distances, torch.zeros(2))
        tensor(0.5000)
    """

    headline = "distance"
    output_size = _DEFAULT_COUNT
    output_name = "distances"
    columns = ("cluster", "distance")
    report_files = ("mistakes.csv", "clusters.csv", _FIGURE)
    has_summary = True

    def __init__(self, *, examples: str | None = None) -> None:
        self.examples = examples
        self._example_paths: list[Path] = []
        self._is_labeled = False
        self._training_images: Tensor | None = None

    def read_all(self, samples: Samples) -> Tensor:
        """Return each sample's class index, which is used only for scores. It is 0 if unlabeled."""
        labels, names = labels_to_indices(samples, "keep")
        self._is_labeled = bool(names)
        if not names:
            return labels
        known = list(self.source_classes)
        indices = class_indices_of(names, known)
        known += [name for name, index in zip(names, indices, strict=True) if index is None]
        self.source_classes = known
        return torch.tensor(class_indices_of(names, known))[labels]

    def fit(self, targets: Tensor, train: Tensor) -> None:
        """Name the clusters after the examples, unless a checkpoint has already named them."""
        if self.examples and not self.class_names:
            examples = _list_examples(self.examples)
            self.class_names, self._example_paths = list(examples), list(examples.values())
        self.output_size = len(self.class_names) or _DEFAULT_COUNT

    def attach(self, model: nn.Module) -> None:
        """Keep the model, so that the task can initialize, reorganize and draw its prototypes."""
        if not isinstance(model, Prototypes):
            raise InputError(
                f"task=clustering needs model=prototypes, but the model is {type(model).__name__}"
            )
        if self.class_names and model.count != len(self.class_names):
            raise InputError(
                f"model.count is {model.count}, but task.examples has {len(self.class_names)} "
                "images; leave out model.count"
            )
        self._model = model

    def initialize(self, batches: Iterator[Tensor], preprocessing: Preprocessing) -> None:
        """Initialize the prototypes from the examples, or else from random training images."""
        sample: list[Tensor] = []
        for batch in batches:
            sample.append(batch)
            enough = min(_SAMPLE_IMAGES, _SAMPLE_VALUES / batch[0].numel())
            if sum(map(len, sample)) >= max(enough, self._model.count):
                break
        model, self._training_images = self._model, torch.cat(sample)
        if len(self._training_images) < model.count:
            raise InputError(
                f"model.count={model.count} is more than the {len(self._training_images)} training "
                "images; lower model.count or add images"
            )
        if self._example_paths:
            fitted = dataclasses.replace(
                preprocessing, channels=model.in_channels, image_size=model.image_size
            )
            decoded = (readers.decode(str(path), fitted) for path in self._example_paths)
            model.anchor_to(torch.cat([to_unit(each.tensor(fitted)) for each in decoded]))
        elif not model.progress:
            model.start_from(self._training_images)

    def on_step_end(self, step: int, steps: int, optimizer: torch.optim.Optimizer) -> None:
        """Let the model remove spare prototypes, and replace those that have too few members."""
        self._model.reorganize(step, steps, optimizer)

    def loss(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the mean distance to the nearest prototype."""
        return outputs.min(1).values.mean()

    def scores(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Return each sample's distance, and a one-hot table (N, clusters, classes) of counts."""
        distances, clusters = outputs.min(1)
        counts = outputs.new_zeros(*outputs.shape, self._class_count)
        counts[torch.arange(len(outputs)), clusters, targets if self._is_labeled else 0] = 1
        return {"loss": distances, "distance": distances, "counts": counts}

    def metrics(self, means: dict[str, Tensor]) -> dict[str, Any]:
        """Return `distance` and `smallest_cluster`, and with labels also `accuracy` and `nmi`."""
        table = means["counts"]
        metrics = {"distance": means["distance"], "smallest_cluster": table.sum(1).min()}
        if not self._is_labeled:
            return metrics
        # A named cluster must match the class of that name, if the data has all of those classes.
        named = class_indices_of(self.class_names, self.source_classes)
        if named and None not in named:
            accuracy = float(table[range(len(named)), named].sum())  # type: ignore[index]
        else:
            accuracy = matched_total(table)
        return metrics | {"accuracy": accuracy, "nmi": normalized_mutual_information(table)}

    def predict(
        self, inputs: Tensor, outputs: Tensor, samples: Sequence[Sample], folder: Path
    ) -> Sequence[Sequence[Any]]:
        """Return each image's cluster, and its distance to that cluster's prototype."""
        return [rows[0] for rows in self._ranked(outputs, 1)]

    def alternatives(self, outputs: Tensor, count: int) -> list[list[Sequence[Any]]]:
        """Return each image's next nearest clusters, with their distances."""
        return [rows[1:] for rows in self._ranked(outputs, 1 + count)]

    def saved_warps(self, inputs: Tensor, steps: list[Step]) -> list[Step]:
        """Return the warp of each image onto its prototype, which inverts the model's warp."""
        (step,) = steps
        inverse = step.mapping.inverse()
        aligned = step.layer.sample(inputs, inverse)
        return [step._replace(input=inputs, mapping=inverse, update=inverse, output=aligned)]

    @staticmethod
    def backdrop(inputs: Tensor) -> Tensor:
        """Return the images, so that figures show each warped prototype on top of its image."""
        return inputs

    def details(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Return each sample's cluster and thumbnail, and its distance as the entry "fault"."""
        distances, clusters = outputs.min(1)
        return {"fault": distances, "cluster": clusters, "thumbnail": _thumbnails(inputs)}

    def summarize(self, results: Results, folder: Path | None) -> dict[str, Any]:
        """Return the size of each cluster, and draw each prototype beside training images."""
        if self._model.alive > self._model.count:
            log.warning(
                "These weights are from before the spare prototypes were removed, so some clusters "
                "may be missing; train to the end of the run, with save.keep=last"
            )
        if folder is not None and self._training_images is not None:
            model, images = self._model, self._training_images
            was_training, device = model.training, model.templates.device
            with torch.no_grad():
                outputs = torch.cat([model.eval()(part.to(device)) for part in images.split(64)])
            model.train(was_training)
            self._draw(self.details(images, outputs.cpu(), torch.empty(0)), folder / _FIGURE)
        sizes = results.details["cluster"].bincount(minlength=self._model.count)
        return {"cluster_sizes": dict(zip(self._names, sizes.tolist(), strict=True))}

    def report(self, results: Results, folder: Path) -> dict[str, Any]:
        """Write each sample's cluster, the samples that fit worst, and the figure."""
        clusters, distances = (results.details[key].tolist() for key in ("cluster", "fault"))
        names, heading = self._names, ["sample", *self.columns]
        rows = [
            [sample, names[cluster], round(distance, 6)]
            for sample, cluster, distance in zip(results.names, clusters, distances, strict=True)
        ]
        write_table(folder / "clusters.csv", [heading, *rows])
        write_table(folder / "mistakes.csv", [heading, *(rows[at] for at, *_ in results.worst)])
        self._draw(results.details, folder / _FIGURE)
        return {}

    @property
    def _names(self) -> Sequence[str]:
        return self.class_names or [str(number) for number in range(self._model.count)]

    @property
    def _class_count(self) -> int:
        return len(self.source_classes) if self._is_labeled else 1

    def _ranked(self, outputs: Tensor, count: int) -> list[list[Sequence[Any]]]:
        """Return the name and the distance of each sample's `count` nearest clusters."""
        names = self._names
        distances, clusters = (each[:, :count].tolist() for each in outputs.sort(stable=True))
        return [
            [(names[cluster], round(distance, 6)) for cluster, distance in zip(*row, strict=True)]
            for row in zip(clusters, distances, strict=True)
        ]

    def _draw(self, details: dict[str, Tensor], path: Path) -> None:
        """Draw one row per cluster: its prototype, followed by its nearest members."""
        from matplotlib.figure import Figure

        prototypes = self._model.prototypes.float().cpu()[:_CLUSTERS_SHOWN]
        names, order = displayable_names(self._names), details["fault"].argsort(stable=True)
        height, width = _to_image(prototypes[0]).shape[:2]
        row_height = 0.6 * min(max(height / width, 0.3), 2)
        figure = Figure(figsize=(8.2, 0.3 + row_height * len(prototypes)))
        axes = figure.add_axes((0.17, 0, 0.82, 1 - 0.3 / figure.get_figheight()))
        for row, prototype in enumerate(prototypes):
            members = order[details["cluster"][order] == row]
            tiles = [prototype, *(details["thumbnail"][members[:_MEMBERS_SHOWN]] / 255)]
            for column, tile in enumerate(tiles):
                left = column + 0.3 * (column > 0)
                extent = (left, left + 0.95, row + 0.95, row)
                axes.imshow(_to_image(tile), "gray", vmin=0, vmax=1, extent=extent, aspect="auto")
            text = f"{names[row][:16]}\n{len(members) / len(order):.0%}"
            style: dict[str, Any] = {"parse_math": False, "family": families_for(text)}
            axes.text(-0.1, row + 0.5, text, ha="right", va="center", size=8, **style)
        axes.text(0.475, -0.1, "prototype", ha="center", size=8)
        axes.text(1.3, -0.1, "nearest members", size=8)
        axes.set(xlim=(0, _MEMBERS_SHOWN + 1.3), ylim=(len(prototypes), 0))
        axes.set_axis_off()
        save_figure(figure, path)


def _list_examples(folder: str) -> dict[str, Path]:
    """Map each class name to its one image. The name is the subfolder's, or else the file's."""
    if not (root := Path(folder).expanduser()).is_dir():
        raise InputError(
            f"task.examples={folder} is not a folder; give one with an image per class"
        )
    found: dict[str, list[Path]] = {}
    for path in find_samples(root):
        first, *others = path.relative_to(root).parts
        found.setdefault(normalized_name(first if others else path.stem), []).append(path)
    if repeated := [name for name, paths in found.items() if len(paths) > 1]:
        raise InputError(
            f"task.examples={folder} has several images of {list_briefly(repeated)}; keep one "
            "image per class"
        )
    return {name: paths[0] for name, paths in found.items()}


def _thumbnails(images: Tensor) -> Tensor:
    """Return small uint8 copies of the images, so that a whole split fits in memory."""
    if (scale := _THUMBNAIL_SIDE / max(images.shape[2:])) < 1:
        images = SF.adaptive_avg_pool2d(
            images, [max(round(n * scale), 1) for n in images.shape[2:]]
        )
    return (images.clamp(0, 1) * 255).round().byte()
