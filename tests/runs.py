"""Helpers that run tiny trainings for tests, in this process or in a subprocess."""

import contextlib
import csv
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch import nn

from stn.training import Learner, compose, train
from tests.support.paths import REPOSITORY

# Includes dropout, and the default data has a distortion, so every source of randomness is tested.
SMALL_MODEL = [
    "model.widths=[4,4]",
    "model.hidden=16",
    "model.localizer_widths=[4]",
    "model.localizer_features=8",
    "model.dropout=0.2",
]
QUIET = ["pictures=false", "trainer.enable_progress_bar=false", "trainer.accelerator=cpu"]
# Five steps per epoch. The default run's recipe is off, so that tuning it doesn't affect tests.
SHORT = [*QUIET, "~recipe", "data.limit=70", "data.batch_size=16", "trainer.max_epochs=3"]
TINY = [*SMALL_MODEL, *SHORT]


def run(folder, *overrides, base=TINY):
    return train(compose([*base, *overrides, f"output_dir={folder}"]))


def resume(folder, *overrides):
    return train(compose([f"resume={folder}", *overrides]))


def image_folder_overrides(root):
    small = ["data.image_size=16", "data.batch_size=8", "data.augment=null"]
    return ["data=image_folder", f"data.root={root}", *small, "optimizer=adamw"]


def read(folder, name="last"):
    return torch.load(Path(folder, "checkpoints", f"{name}.ckpt"), weights_only=True)


def same_weights(first, second, name="last"):
    ours, theirs = (read(folder, name)["state_dict"] for folder in (first, second))
    return ours.keys() == theirs.keys() and all(torch.equal(ours[k], theirs[k]) for k in ours)


def rows(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@contextlib.contextmanager
def at_batch(number, action):
    """Call `action(learner, loss)` in batch `number`, counted from 1.

    If the action returns a value, that value replaces the loss.
    """
    step = Learner.training_step

    def training_step(self, batch, batch_idx):
        loss = step(self, batch, batch_idx)
        changed = action(self, loss) if self.progress.batches + 1 == number else None
        return loss if changed is None else changed

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Learner, "training_step", training_step)
        yield


def interrupt(folder, batch, *overrides, number=signal.SIGTERM, base=TINY):
    """Start a run, send it a signal during the given batch, and return its exit code."""
    with (
        at_batch(batch, lambda *_: os.kill(os.getpid(), number)),
        pytest.raises(SystemExit) as stop,
    ):
        run(folder, *overrides, base=base)
    return stop.value.code


@contextlib.contextmanager
def started(*arguments, log, program=("-m", "stn"), threads=None):
    """Start a subprocess in its own process group, and kill that group when the block ends."""
    threads = str(threads or torch.get_num_threads())
    path = os.pathsep.join(filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path}
    environment |= {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads}
    environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with open(log, "ab") as output:
        process = subprocess.Popen(
            [sys.executable, *program, *map(str, arguments)],
            stdout=output,
            stderr=subprocess.STDOUT,
            cwd=log.parent,
            env=environment,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def finish(*arguments, log, **options):
    with started(*arguments, log=log, **options) as process:
        assert process.wait(300) == 0, log.read_text()


def wait_until(condition, process, log):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, log.read_text()
        time.sleep(0.01)


def saved_step(folder):
    return read(folder)["global_step"] if Path(folder, "checkpoints/last.ckpt").exists() else -1


class OwnNet(nn.Module):
    """An example of a user-defined model."""

    def __init__(self, in_channels, num_classes, width=4):
        super().__init__()
        self.features = nn.Conv2d(in_channels, width, 3)
        self.head = nn.Linear(width, num_classes)

    def forward(self, images):
        return self.head(self.features(images).relu().mean((2, 3)))


def own_dataset(count=24):
    """Return an example of a user-defined data set."""
    labels = torch.arange(count) % 2
    noise = torch.rand(count, 2, 8, 8, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset((noise + labels.view(-1, 1, 1, 1)) / 2, labels)
