"""warps.png, and an animation of it over training."""

from __future__ import annotations

import io
import os
from pathlib import Path
from typing import Any

import lightning as L
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor, nn

from stn._base.files import replacing
from stn.nn import SpatialTransformer
from stn.training.watch._drawing import draw_inputs, draw_warps
from stn.training.watch._probe import Inputs, fetch, optional

_SAMPLES = 16
# Frames thin out as change slows. Their steps don't depend on the run's length, so a resumed or
# extended run continues the same series.
_FRAME_STEPS = frozenset(round(10 * 1.6**index) for index in range(45))


def save_warps(model: nn.Module, inputs: Tensor, path: str | os.PathLike[str]) -> None:
    """Draw up to 16 inputs with the sampled regions outlined, beside the transformers' outputs.

    Args:
        model: any module that holds a `SpatialTransformer`.
        inputs: a batch that it takes, (N, C, H, W). Volumes are shown from the front.
        path: the picture to write, such as "warps.png".
    """
    if inputs.dim() not in (4, 5) or not len(inputs):
        raise ValueError(f"inputs must be a batch of images or volumes, got {tuple(inputs.shape)}")
    if not any(isinstance(module, SpatialTransformer) for module in model.modules()):
        raise ValueError(f"{type(model).__name__} holds no stn.nn.SpatialTransformer to draw")
    _save(draw_warps(model, inputs[:_SAMPLES]), Path(path))


def save_inputs(inputs: Tensor, path: Path) -> None:
    _save(draw_inputs(inputs), path)


def _save(picture: Image.Image, path: Path, **options: Any) -> None:
    kind = Image.registered_extensions().get(path.suffix.lower())
    if kind is None:
        raise ValueError(f"path must end in a picture's suffix, such as .png, got {str(path)!r}")
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as temporary:
        picture.save(temporary, kind, **options)


class WarpPictures(L.Callback):
    """Keeps `warps.png` up to date, and makes `warps.gif` from the pictures in `frames/`.

    Args:
        model: the network itself, not a compiled or distributed wrapper.
        inputs: a fixed batch, or a function that gives one.
        folder: where to write.
    """

    def __init__(self, model: nn.Module, inputs: Inputs, folder: str | os.PathLike[str]) -> None:
        self._model = model
        self._inputs = inputs
        self._folder = Path(folder)
        self._animate = any(isinstance(module, SpatialTransformer) for module in model.modules())
        self._drawn_at: int | None = None

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.global_step == 0:
            self._frame(trainer)

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        if self._animate and trainer.global_step in _FRAME_STEPS:
            self._frame(trainer)

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._frame(trainer)
        if trainer.is_global_zero and self._animate:
            with optional("warps.gif"):
                self._write_animation(trainer.global_step)

    def on_test_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        # The weights that were tested are the ones that people will use.
        if trainer.is_global_zero:
            with optional("warps.png"):
                _save(self._draw(), self._folder / "warps.png")

    def _draw(self) -> Image.Image:
        self._inputs = fetch(self._inputs)
        return draw_warps(self._model, self._inputs[:_SAMPLES])

    def _frame(self, trainer: L.Trainer) -> None:
        step = trainer.global_step
        # With gradient accumulation several batches end at one step.
        if not trainer.is_global_zero or step == self._drawn_at:
            return
        self._drawn_at = step
        encoded = io.BytesIO()
        self._draw().save(encoded, "PNG", compress_level=1)
        with optional("warps.png"):
            for name in ["warps.png", f"frames/{step:09d}.png"][: 1 + self._animate]:
                (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
                with replacing(self._folder / name) as temporary:
                    temporary.write_bytes(encoded.getbuffer())

    def _write_animation(self, last_step: int) -> None:
        frames = []
        for path in sorted((self._folder / "frames").glob(f"{'[0-9]' * 9}.png")):
            if int(path.stem) <= last_step:
                with Image.open(path) as picture:
                    frame = ImageOps.expand(picture, (0, 10, 0, 0), "white")
                ImageDraw.Draw(frame).text((10, 4), f"step {int(path.stem):,}", fill="black")
                frames.append(frame.quantize(method=Image.Quantize.FASTOCTREE))
        if frames:
            durations = [250] * (len(frames) - 1) + [2000]
            options = {"append_images": frames[1:], "duration": durations, "optimize": False}
            _save(frames[0], self._folder / "warps.gif", save_all=True, loop=0, **options)
