"""The alignments of a set, kept in one text file with a line for each frame.

The first line of the file describes the set. A linear alignment is described completely by its
line. A deformation is saved as an ordinary alignment in a folder of its own.
"""

from __future__ import annotations

import dataclasses
import json
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from stn._base.errors import InputError, first_line, list_briefly
from stn.registration._alignment import SET_FILE, Alignment, RegistrationWarning, Report
from stn.registration._grid import VoxelGrid
from stn.registration._loading import load_alignment
from stn.registration._sets.frames import LazySequence
from stn.registration._storage import grid_from_dict

FIELDS_FOLDER = "alignments"
_FORMAT_VERSION = 1


class Record(NamedTuple):
    """One frame's line in the file.

    Attributes:
        name: The frame's file name, if the frames are separate files.
        status: "ok", "blank", "corrupt" or "failed".
        matrix: The linear part of the alignment.
        field: The number of the folder with the deformation, if there is one.
        moving: The frame's grid, unless it is the grid that all frames share, or is unknown.
        report: The fields of the alignment's `Report`.
    """

    name: str | None
    status: str
    matrix: list[list[float]]
    field: int | None
    moving: dict[str, Any] | None
    report: dict[str, Any] | None

    @property
    def reason(self) -> str:
        return (self.report or {}).get("failure") or ""


class AlignmentStore:
    """The alignments from a template to the frames that have been fitted so far.

    Args:
        fixed: The template's grid.
        moving: The grid that all frames share, if they do.
        folder: The folder in which to save the alignments. Without one, they stay in memory.
        device: The device on which the alignments create their mappings.
    """

    def __init__(
        self,
        fixed: VoxelGrid,
        moving: VoxelGrid | None,
        folder: Path | None = None,
        device: torch.device | None = None,
    ) -> None:
        self.fixed, self.moving, self.folder, self.device = fixed, moving, folder, device
        # Lines of text take a tenth of the memory of `Alignment` objects.
        self._lines: list[str] = []
        self._deformations: dict[int, Alignment] = {}

    def __len__(self) -> int:
        return len(self._lines)

    def create_file(self) -> None:
        if self.folder:
            grids = {"fixed": self.fixed.to_dict(), "moving": self.moving and self.moving.to_dict()}
            line = json.dumps({"format": _FORMAT_VERSION, **grids})
            (self.folder / SET_FILE).write_text(line + "\n", encoding="ascii")

    @staticmethod
    def load(folder: Path, device: torch.device | None = None) -> AlignmentStore:
        path = folder / SET_FILE
        if not path.is_file():
            raise InputError(f"{folder} holds no {SET_FILE}; give the output_dir of `stn align`")
        try:
            first, *lines = filter(str.strip, path.read_text(encoding="utf-8-sig").splitlines())
            stored = json.loads(first)
            if stored["format"] != _FORMAT_VERSION:
                raise ValueError(f"its format {stored['format']} needs a newer stn-toolkit")
            fixed = grid_from_dict(stored["fixed"])
            moving = stored["moving"] and grid_from_dict(stored["moving"])
            store = AlignmentStore(fixed, moving, folder, device)
            store._lines = lines
            for record in store.records():
                if [len(row) for row in record.matrix] != [fixed.ndim + 1] * (fixed.ndim + 1):
                    raise ValueError(f"a matrix has the wrong shape: {record.matrix}")
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} cannot be read: {first_line(error)}") from error
        return store

    def add(self, name: str | None, status: str, alignment: Alignment) -> None:
        """Add the next frame's alignment."""
        index, moving = len(self), alignment._grids["moving"]
        if not alignment.is_linear and self.folder:
            # Write the field before the line that refers to it, in case the process is killed.
            self._field_folder(index).mkdir(parents=True, exist_ok=True)
            alignment._write(self._field_folder(index))
        elif not alignment.is_linear:
            self._deformations[index] = alignment
        field = None if alignment.is_linear else index
        grid = None if self.moving or moving is None else moving.to_dict()
        report = dataclasses.asdict(alignment.report) if alignment.report else None
        self.add_record(Record(name, status, alignment.matrix.tolist(), field, grid, report))

    def add_record(self, record: Record) -> None:
        self._lines.append(json.dumps(record._asdict()))
        if self.folder:
            with (self.folder / SET_FILE).open("a", encoding="ascii") as file:
                file.write(self._lines[-1] + "\n")

    def record(self, index: int) -> Record:
        return Record(**json.loads(self._lines[index]))

    def records(self) -> Iterator[Record]:
        return map(self.record, range(len(self)))

    def alignment(self, index: int) -> Alignment:
        record = self.record(index)
        moving = grid_from_dict(record.moving) if record.moving else self.moving
        if record.field is None:
            steps: Any = [torch.tensor(record.matrix, dtype=torch.float64, device="cpu")]
        elif self.folder:
            steps = load_alignment(self._field_folder(record.field))._steps
        else:
            steps = self._deformations[record.field]._steps
        report = Report(**record.report) if record.report else None
        return Alignment(steps, self.fixed, moving, report, device=self.device)

    def alignments(self) -> Sequence[Alignment]:
        return LazySequence(len(self), self.alignment)

    def index_of(self, frame: str) -> int:
        """Return the index of the frame that has this number or file name."""
        if frame.isdecimal() and len(frame) < 20 and int(frame) < len(self):
            return int(frame)
        names = [Path(record.name or "").parts for record in self.records()]
        typed = Path(frame).parts
        # Accept the path that was given to `stn align`, which may have more folders than the name.
        matches = [at for at, name in enumerate(names) if name and typed[-len(name) :] == name]
        if not matches:
            example = f", or a file name such as {Path(*names[0])}" if names[0] else ""
            raise InputError(
                f"frame must be a number from 0 to {len(self) - 1}{example}; got {frame}"
            )
        return max(matches, key=lambda at: len(names[at]))

    def warn_of_flagged_frames(self) -> None:
        flagged = [
            f"{record.name or f'frame {index}'} ({record.status})"
            for index, record in enumerate(self.records())
            if record.status != "ok"
        ]
        if flagged:
            message = f"{len(flagged):,} of {len(self):,} frames could not be aligned: "
            warnings.warn(message + list_briefly(flagged, 5), RegistrationWarning, stacklevel=3)

    def _field_folder(self, index: int) -> Path:
        assert self.folder is not None
        return self.folder / FIELDS_FOLDER / f"{index:05}"


def load_alignments(folder: str | os.PathLike[str]) -> Sequence[Alignment]:
    """Load the alignments that `stn align`, or `align` with `output_dir`, saved for a set.

    Args:
        folder: The `output_dir` of that run.

    Returns:
        One `Alignment` from the template to each frame. Each is read when it is requested. If some
        frames could not be aligned, a `RegistrationWarning` is issued, and their
        `report.failure` gives the reason.

    Raises:
        stn.InputError: If the folder holds no alignments of a set, or if they are damaged.

    Examples:
        >>> import tempfile
        >>> import torch
        >>> from stn.registration import align, load_alignments
        >>> x, y = torch.meshgrid([torch.arange(64.0)] * 2, indexing="xy")
        >>> centers = [(22, 24), (36, 40)]
        >>> image = sum((-((x - a) ** 2 + (y - b) ** 2) / 40).exp() for a, b in centers)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = align([image, image.roll(4, 1)], reference="first", output_dir=folder)
        ...     load_alignments(folder)[1].to_moving([[22.0, 24.0]]).round().tolist()
        [[26.0, 24.0]]
    """
    store = AlignmentStore.load(Path(folder).expanduser())
    store.warn_of_flagged_frames()
    return store.alignments()
