"""Writes augmented.png and splits.csv, which describe a run's data, before training starts."""

from pathlib import Path

from stn._base.files import write_table
from stn.training._loop.task_data import TaskData
from stn.training.watch._probe import warn_if_write_fails
from stn.training.watch._warps import save_inputs


def report_data(data: TaskData, folder: Path, pictures: bool) -> None:
    if pictures and data.augment.steps:
        with warn_if_write_fails("augmented.png"):
            save_inputs(data.preview(32, "train", augmented=True)[0], folder / "augmented.png")
    if data.collection.digests is not None:
        name = data.collection.name
        rows = [
            (name(i), split) for split, indices in data.splits.items() for i in indices.tolist()
        ]
        write_table(folder / "splits.csv", [("sample", "split"), *rows])
