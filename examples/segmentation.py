"""An example of a custom task: semantic segmentation with a small U-Net. See docs/own-task.md."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

import stn
from stn.geometry import Mapping
from stn.tasks import Sample

# The loss ignores pixels with this label. When a mask is padded or rotated, the pixels that come
# from outside the original mask get this label.
IGNORED = 255


class Segmentation(stn.tasks.Task):
    headline, maximize = "mean_iou", True
    output_name, columns = "logits", ("mask",)

    def __init__(self, classes: int) -> None:
        # The number of classes. `read` marks a mask pixel as ignored if its label is >= `classes`.
        self.output_size = classes

    def read(self, sample: Sample) -> np.ndarray:
        mask = np.array(Image.open(sample.path) if isinstance(sample.value, str) else sample.value)
        if mask.shape != sample.size:
            raise ValueError(f"the mask has shape {mask.shape}, but its image has {sample.size}")
        return np.where((mask >= 0) & (mask < self.output_size), mask, IGNORED).astype(np.uint8)

    def follow(self, targets: Tensor, mapping: Mapping, size: tuple[int, ...]) -> Tensor:
        return mapping.sample(targets[:, None], size, mode="nearest", fill=IGNORED)[:, 0]

    def loss(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> Tensor:
        total = F.cross_entropy(outputs, targets.long(), ignore_index=IGNORED, reduction="sum")
        return total / (targets != IGNORED).sum().clamp(min=1)

    def scores(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        classes = torch.arange(self.output_size, device=targets.device)[:, None, None]
        true = targets[:, None] == classes
        predicted = (outputs.argmax(1, keepdim=True) == classes) & (targets != IGNORED)[:, None]
        return {"both": (true & predicted).sum((2, 3)), "either": (true | predicted).sum((2, 3))}

    def metrics(self, means: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"mean_iou": (means["both"] / means["either"]).nanmean()}

    def predict(
        self, inputs: Tensor, outputs: Tensor, samples: Sequence[Sample], folder: Path
    ) -> list[list[str]]:
        paths = [folder / f"{sample.name}.png" for sample in samples]
        for logits, sample, path in zip(outputs.cpu(), samples, paths, strict=True):
            # `to_file` maps each position in the original image to its position in the model's
            # input. Sampling with it gives logits that line up with the original image.
            to_file = sample.view.inverse()
            mask = to_file.sample(logits[None], sample.size, padding_mode="border").argmax(1)[0]
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(mask.byte().numpy()).save(path)
        return [[str(path)] for path in paths]


class Net(nn.Module):
    def __init__(
        self, in_channels: int, num_classes: int, widths: tuple[int, ...] = (24, 32, 48, 64)
    ) -> None:
        super().__init__()
        self.body = stn.nn.UNetLocalizer(in_channels, widths)
        self.head = nn.Conv2d(self.body.out_features, num_classes, 1)

    def forward(self, images: Tensor) -> Tensor:
        return F.interpolate(self.head(self.body(images)), images.shape[2:], mode="bilinear")
