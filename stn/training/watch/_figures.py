"""Figures for papers, which show what a model's spatial transformers do."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from stn._base.checks import check_count, check_number
from stn.nn import SpatialTransformer, Step
from stn.tasks._figures import valid_unicode
from stn.training.watch._files import check_suffix, save_figure
from stn.training.watch._layout import Size, arrange
from stn.training.watch._probe import observe
from stn.training.watch._tiles import Tiles, to_pixels, warp_tiles

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def save_warps(
    model: nn.Module,
    inputs: Tensor,
    path: str | os.PathLike[str] | None = None,
    *,
    size: tuple[float, float | None] | None = None,
    columns: int | None = None,
    labels: Iterable[object] | None = None,
    max_samples: int = 16,
) -> Figure:
    """Draw inputs with the sampled regions outlined, next to the transformers' outputs.

    Args:
        model: Any module that contains a `SpatialTransformer`. It runs in eval mode.
        inputs: A batch for the model: images `(N, C, H, W)`, or volumes `(N, C, D, H, W)`. Volumes
            are shown as a maximum projection along D.
        path: The file to write, such as "warps.pdf", or None to only return the figure. In PDF,
            SVG and EPS files, the outlines and labels are vector graphics. Images have 300 dpi.
        size: The figure's `(width, height)` in inches. A height of None is fitted to the contents.
            By default, the figure is at most 6.9 inches wide.
        columns: The number of samples in a row. The default depends on `size`.
        labels: One label for each of the N inputs, drawn above it as plain text.
        max_samples: Only this many inputs are drawn, from the start of the batch.

    Returns:
        The Matplotlib figure. It has one `Axes` for each image, sample by sample.

    Raises:
        ValueError: If `inputs` is not a batch of images or volumes, if the model calls no spatial
            transformer, if `path` doesn't have the suffix of an image format, if the number of
            labels is not N, or if `size`, `columns` or `max_samples` is invalid.

    Examples:
        >>> import tempfile
        >>> import torch
        >>> import stn.models
        >>> from stn.training.watch import save_warps
        >>> model, images = stn.models.create("st_cnn"), torch.zeros(4, 1, 28, 28)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     figure = save_warps(model, images, f"{folder}/warps.pdf", size=(3.3, 2), columns=2)
        >>> len(figure.axes)
        8
    """
    _check_arguments(model, inputs, path, size, columns)
    texts = [""] * len(inputs) if labels is None else _as_texts(labels)
    if len(texts) != len(inputs):
        raise ValueError(f"labels must have one entry per input ({len(inputs)}), got {len(texts)}")
    inputs = inputs[: check_count("max_samples", max_samples)]
    steps = _steps(model, inputs, one_per_input=labels is not None)
    strip = warp_tiles(model, inputs, steps)
    count = min(len(inputs), *(len(tiles.pixels) for tiles in strip))
    return _finish(arrange(strip, texts[:count], size, columns), path)


def save_class_means(
    model: nn.Module,
    inputs: Tensor,
    targets: Tensor | Sequence[int],
    path: str | os.PathLike[str] | None = None,
    *,
    size: tuple[float, float | None] | None = None,
    columns: int | None = None,
    labels: Iterable[object] | None = None,
    batch_size: int = 256,
) -> Figure:
    """Draw each class's mean image before and after the spatial transformers.

    The mean of unaligned images is blurry. If a transformer brings the samples of a class into the
    same pose, the mean of its outputs is sharp. If the model warps an input several times, each
    warp gets its own row of outputs. Mean images have little contrast, so the pixel values of each
    row are rescaled to span black to white, by the same factor for all classes.

    Args:
        model: Any module that contains a `SpatialTransformer`. It runs in eval mode.
        inputs: The images `(N, C, H, W)` or volumes `(N, C, D, H, W)` to average, such as a test
            set. A mean volume is shown as a maximum projection along D.
        targets: The class index of each input, of shape `(N,)`. Only classes that occur are drawn.
        path: The file to write, as in `save_warps`, or None to only return the figure.
        size: The figure's `(width, height)` in inches. A height of None is fitted to the contents.
            By default, the figure is at most 6.9 inches wide.
        columns: The number of classes in a row. The default depends on `size`.
        labels: The class names by class index, drawn as plain text. The default is the indices.
        batch_size: The number of inputs that the model receives at a time.

    Returns:
        The Matplotlib figure. It has one `Axes` for each image, class by class.

    Raises:
        ValueError: If `inputs` is not a batch of images or volumes, if `targets` doesn't hold N
            class indices, if the model calls no spatial transformer, if `path` doesn't have the
            suffix of an image format, if `labels` has no name for some class, or if `size`,
            `columns` or `batch_size` is invalid.

    Examples:
        >>> import torch
        >>> import stn.models
        >>> from stn.training.watch import save_class_means
        >>> model, images = stn.models.create("st_cnn"), torch.rand(4, 1, 28, 28)
        >>> figure = save_class_means(model, images, [0, 1, 1, 0], labels=["cat", "dog"])
        >>> len(figure.axes)
        4
    """
    _check_arguments(model, inputs, path, size, columns)
    targets = _as_class_indices(targets, len(inputs))
    classes, members, counts = targets.unique(return_inverse=True, return_counts=True)
    if labels is None:
        texts = _as_texts(classes)
    elif len(names := _as_texts(labels)) > classes[-1]:
        texts = [names[index] for index in classes.tolist()]
    else:
        raise ValueError(
            f"labels must name every class index up to {int(classes[-1])}, got {len(names)} names"
        )
    sums: dict[str, Tensor] = {}
    check_count("batch_size", batch_size)
    for batch, indices in zip(inputs.split(batch_size), members.split(batch_size), strict=True):
        for heading, images in _stages(_steps(model, batch, one_per_input=True)).items():
            if heading not in sums:
                sums[heading] = torch.zeros(len(classes), *images.shape[1:])
            sums[heading].index_add_(0, indices, images.float().cpu())
    means = [(total.movedim(0, -1) / counts).movedim(-1, 0) for total in sums.values()]
    strip = [Tiles(to_pixels(_stretched(mean))) for mean in means]
    return _finish(arrange(strip, texts, size, columns, headings=list(sums)), path)


def _stages(steps: list[Step]) -> dict[str, Tensor]:
    """Return the input and output images of the transformers, listing each tensor only once.

    Each key is the heading of a row in the figure, such as "Before" or "After 2".
    """
    stages: dict[str, Tensor] = {}
    for number, step in enumerate(steps, start=1):
        if not any(step.input is images for images in stages.values()):
            stages[f"Before {number}" if stages else "Before"] = step.input
        stages[f"After {number}" if len(steps) > 1 else "After"] = step.output
    return stages


def _stretched(images: Tensor) -> Tensor:
    low, high = images.nan_to_num(0.0, 0.0, 0.0).aminmax()
    return (images - low) / (high - low) if high > low else images


def _steps(model: nn.Module, inputs: Tensor, *, one_per_input: bool) -> list[Step]:
    steps = observe(model, inputs)
    if not steps:
        raise ValueError(f"{type(model).__name__} calls no SpatialTransformer in eval mode")
    for step in steps:
        if one_per_input and len(step.input) != len(inputs):
            raise ValueError(
                f"a transformer received {len(step.input)} images for {len(inputs)} inputs, so its "
                "images can't be labeled; pass that transformer as `model`, and its own input "
                "images as `inputs`"
            )
    return steps


def _check_arguments(
    model: nn.Module,
    inputs: Tensor,
    path: str | os.PathLike[str] | None,
    size: Size | None,
    columns: int | None,
) -> None:
    if inputs.dim() not in (4, 5) or not len(inputs):
        raise ValueError(f"inputs must be a batch of images or volumes, got {tuple(inputs.shape)}")
    if not any(isinstance(module, SpatialTransformer) for module in model.modules()):
        raise ValueError(f"{type(model).__name__} holds no stn.nn.SpatialTransformer to draw")
    if path is not None:
        check_suffix(Path(path))
    if columns is not None:
        check_count("columns", columns)
    if size is not None:
        if not isinstance(size, Sequence) or len(size) != 2:
            raise ValueError(f"size must be (width, height) or (width, None), got {size!r}")
        for side in [size[0]] if size[1] is None else [size[0], size[1]]:
            # Reject a size that was probably meant in pixels. A figure of that many inches would
            # need gigabytes of memory.
            if check_number("each side in size", side, positive=True) > 100:
                raise ValueError(f"size is in inches, and at most 100 on each side, got {size!r}")


def _as_texts(labels: Iterable[object]) -> list[str]:
    if isinstance(labels, (str, dict)) or not isinstance(labels, Iterable):
        raise ValueError(f"labels must be a list, got {labels!r}")
    return [valid_unicode(str(x.tolist() if isinstance(x, Tensor) else x)) for x in labels]


def _as_class_indices(targets: Tensor | Sequence[int], count: int) -> Tensor:
    expected = f"targets must be {count} class indices (integers from 0), one per input"
    try:
        indices = torch.as_tensor(targets).cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{expected}; pass class names as labels instead") from error
    if indices.shape != (count,) or indices.is_floating_point():
        raise ValueError(f"{expected}, got {indices.dtype} of shape {tuple(indices.shape)}")
    if (lowest := int(indices.long().min())) < 0:
        raise ValueError(f"{expected}, got {lowest}; leave out the unlabeled inputs")
    return indices.long()


def _finish(figure: Figure, path: str | os.PathLike[str] | None) -> Figure:
    if path is not None:
        save_figure(figure, Path(path))
    return figure
