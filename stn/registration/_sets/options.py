"""Checking the options of `align` before the fit starts, so that no mistake wastes it."""

from __future__ import annotations

import dataclasses
import numbers
import typing
from pathlib import Path
from typing import Any

import torch

from stn._base.errors import InputError, first_line, unknown
from stn.registration._register import Transform
from stn.registration._sampling import check_fill
from stn.registration._scan import Form, Scan, as_scan, in_one_world, in_world_of, read_scan
from stn.registration._sets.frames import channel_count, check_comparable, is_path, leading_channel

_REFERENCES = ("mean", "first", "previous")
_METRICS = ("auto", "lncc", "mi", "mse")


@dataclasses.dataclass
class Options:
    """The arguments of `align` that describe the fit. A file's name is converted to a `Path`."""

    transform: str
    reference: Any
    channel: int | None
    metric: str
    mask: Any
    fill: float | None
    form: Form | None
    device: torch.device | None = None

    def __post_init__(self) -> None:
        choices = {"transform": typing.get_args(Transform), "metric": _METRICS}
        for name, known in (choices | {"form": (None, *typing.get_args(Form))}).items():
            if getattr(self, name) not in known:
                raise unknown(name, getattr(self, name), filter(None, known))
        is_named = isinstance(self.reference, str) and self.reference in _REFERENCES
        if is_path(self.reference) and not is_named:
            self.reference = Path(self.reference).expanduser()
            if not self.reference.exists():
                raise InputError(
                    f"reference must be mean, first, previous or a file, but {self.reference} "
                    "doesn't exist"
                )
        if is_path(self.mask):
            self.mask = Path(self.mask).expanduser()
            if not self.mask.exists():
                raise InputError(f"{self.mask}: no such file")

    def images(self) -> list[Any]:
        return [self.reference, self.mask]

    def prepared(self, first: Scan, device: torch.device | str | None) -> Options:
        """Check the options against the `first` frame, and read their images into its world."""
        self._check_frame(first)
        try:
            device = torch.empty(1, device=device or first.values.device).device
        except (RuntimeError, AssertionError) as error:  # A CPU-only torch raises AssertionError.
            raise InputError(f"device={device} can't be used: {first_line(error)}") from error
        reference, mask, grid = self.reference, self.mask, first._grid
        if not isinstance(reference, str):
            reference = in_one_world(first, self._read("reference"))[1]
            check_comparable(grid, reference._grid, "reference")
            reference, grid = leading_channel(reference, self.channel, device), reference._grid
        if mask is not None:
            mask = in_world_of(grid, self._read("mask"), "mask", "the template")
        return dataclasses.replace(self, reference=reference, mask=mask, device=device)

    def _read(self, name: str) -> Scan:
        if isinstance(image := getattr(self, name), Path):
            return read_scan(image, labels=name == "mask", form=self.form)
        return as_scan(name, image, labels=name == "mask")

    def _check_frame(self, frame: Scan) -> None:
        check_fill(self.fill, frame)
        axis_count, channels = sum(side > 1 for side in frame.size), channel_count(frame)
        if axis_count < 2:
            raise InputError(f"a frame is {frame._grid}; it needs two axes of more than one voxel")
        if self.transform == "projective" and axis_count == 3:
            raise InputError(f"transform=projective needs 2D images, but a frame is {frame._grid}")
        is_channel = isinstance(self.channel, numbers.Integral) and self.channel in range(channels)
        if not (self.channel is None or is_channel):
            raise InputError(
                f"channel must be from 0 to {channels - 1}, because the frames have {channels} "
                f"channel{'s' * (channels > 1)} and they are counted from 0; got {self.channel}"
            )
