"""Writes warps.png, which shows what the transformers sample, and its animation, warps.gif."""

from __future__ import annotations

import io
import os
from pathlib import Path
from typing import Any

import lightning as L
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor, nn

from stn._base.files import atomic_write
from stn.nn import SpatialTransformer
from stn.training.watch._drawing import draw_inputs, draw_warps
from stn.training.watch._files import save_image
from stn.training.watch._probe import Inputs, fetch, warn_if_write_fails

# The steps at which animation frames are saved. They get further apart, because the model changes
# more slowly later on. They don't depend on the run's length, so a resumed or extended run
# continues the same series.
_FRAME_STEPS = frozenset(round(10 * 1.6**index) for index in range(45))


def save_preview(model: nn.Module, inputs: Tensor, path: Path) -> None:
    save_image(draw_warps(model, inputs), path)


def save_inputs(inputs: Tensor, path: Path) -> None:
    save_image(draw_inputs(inputs), path)


class WarpPictures(L.Callback):
    """A callback that draws what the spatial transformers sample as training progresses.

    It keeps `warps.png` up to date, saves the earlier versions in `frames/`, and combines them into
    the animation `warps.gif` when training ends.

    Args:
        model: The network itself, not a compiled or distributed wrapper of it.
        inputs: A fixed batch of images `(N, C, H, W)` or volumes `(N, C, D, H, W)`, or a function
            that returns such a batch.
        folder: The folder to write the files to.

    Examples:
        >>> import torch
        >>> import stn.models
        >>> from stn.training.watch import WarpPictures
        >>> model, images = stn.models.create("st_cnn"), torch.zeros(8, 1, 28, 28)
        >>> callbacks = [WarpPictures(model, images, "my_run")]  # for lightning.Trainer
    """

    def __init__(self, model: nn.Module, inputs: Inputs, folder: str | os.PathLike[str]) -> None:
        self._model = model
        self._inputs = inputs
        self._folder = Path(folder)
        self._animate = any(isinstance(module, SpatialTransformer) for module in model.modules())
        self._drawn_at: int | None = None

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """Draw the first frame, unless the run is being resumed."""
        if trainer.global_step == 0:
            self._save_frame(trainer)

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        """Draw a frame, if one is due at this step."""
        if self._animate and trainer.global_step in _FRAME_STEPS:
            self._save_frame(trainer)

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """Draw the last frame, and write the animation."""
        self._save_frame(trainer)
        if trainer.is_global_zero and self._animate:
            with warn_if_write_fails("warps.gif"):
                self._write_animation(trainer.global_step)

    def on_test_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """Draw `warps.png` again with the tested weights, which are the ones that will be used."""
        if trainer.is_global_zero:
            with warn_if_write_fails("warps.png"):
                save_image(self._draw(), self._folder / "warps.png")

    def _draw(self) -> Image.Image:
        self._inputs = fetch(self._inputs)
        return draw_warps(self._model, self._inputs)

    def _save_frame(self, trainer: L.Trainer) -> None:
        step = trainer.global_step
        # With gradient accumulation, several batches have the same step number. Draw it only once.
        if not trainer.is_global_zero or step == self._drawn_at:
            return
        self._drawn_at = step
        encoded = io.BytesIO()
        self._draw().save(encoded, "PNG", compress_level=1)
        with warn_if_write_fails("warps.png"):
            for name in ["warps.png", f"frames/{step:09d}.png"][: 1 + self._animate]:
                (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
                with atomic_write(self._folder / name) as temporary:
                    temporary.write_bytes(encoded.getbuffer())

    def _write_animation(self, last_step: int) -> None:
        frames = []
        for path in sorted((self._folder / "frames").glob(f"{'[0-9]' * 9}.png")):
            if int(path.stem) <= last_step:
                with Image.open(path) as image:
                    frame = ImageOps.expand(image, (0, 10, 0, 0), "white")
                ImageDraw.Draw(frame).text((10, 4), f"step {int(path.stem):,}", fill="black")
                frames.append(frame.quantize(method=Image.Quantize.FASTOCTREE))
        if frames:
            durations = [250] * (len(frames) - 1) + [2000]
            options = {"append_images": frames[1:], "duration": durations, "optimize": False}
            save_image(frames[0], self._folder / "warps.gif", save_all=True, loop=0, **options)
