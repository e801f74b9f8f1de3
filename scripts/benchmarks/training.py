"""Benchmark training on MNIST.

The script compares the time per epoch of `stn train` and of a plain PyTorch loop. It also measures
the training loop's overhead and the time to reach 99% accuracy.

    python scripts/benchmarks/training.py --root FOLDER_WITH_MNIST [epoch] [overhead] [accuracy]

Run this on an idle machine. The implementations take turns, and each is run several times. The
reported epoch times and overheads are medians.
"""

import argparse
import json
import os
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import stn
import stn.nn
from stn.data.sources.mnist import FILES

PARTS = ("epoch", "overhead", "accuracy")
HERE = Path(__file__).resolve()


class PlainNetwork(nn.Module):
    """The network that `stn train model=tutorial` trains, built only from torch's own operators."""

    def __init__(self) -> None:
        super().__init__()
        head = nn.Linear(32, 6)
        nn.init.zeros_(head.weight)
        head.bias.data = torch.eye(2, 3).flatten()
        self.localizer = nn.Sequential(
            *(nn.Conv2d(1, 8, 7), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Conv2d(8, 10, 5), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(90, 32), nn.ReLU(), head),
        )
        self.classifier = nn.Sequential(
            *(nn.Conv2d(1, 10, 5), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Conv2d(10, 20, 5), nn.Dropout2d(), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(320, 50), nn.ReLU(), nn.Dropout(), nn.Linear(50, 10)),
        )

    def forward(self, images: Tensor) -> Tensor:
        grid = F.affine_grid(self.localizer(images).view(-1, 2, 3), list(images.shape), False)
        return self.classifier(F.grid_sample(images, grid, align_corners=False))


def write_torchvision_layout(root: str, folder: Path) -> None:
    from stn.training import DataModule

    mnist = DataModule({"name": "mnist", "root": root}).data
    (folder / "MNIST/raw").mkdir(parents=True)
    assert mnist.collection.images is not None
    both = (mnist.collection.images, mnist.targets)
    parts = [t[mnist.collection.splits[split]] for split in ("train", "test") for t in both]
    for name, part in zip(FILES, parts, strict=True):
        values = part.squeeze().byte().numpy()
        header = struct.pack(f">{values.ndim + 1}I", 0x800 + values.ndim, *values.shape)
        (folder / "MNIST/raw" / name).write_bytes(header + values.tobytes())


def plain_epoch(folder: Path, workers: int) -> float:
    """Train for one epoch as PyTorch's STN tutorial does, and return the seconds per sample."""
    from torchvision import datasets, transforms

    steps = [transforms.ToTensor(), transforms.Normalize((0.1307,), (0.3081,))]
    digits = datasets.MNIST(folder, transform=transforms.Compose(steps))
    loader = torch.utils.data.DataLoader(digits, 64, shuffle=True, num_workers=workers)
    network = PlainNetwork()
    optimizer = torch.optim.SGD(network.parameters(), lr=0.01)
    start = time.perf_counter()
    for images, labels in loader:
        optimizer.zero_grad()
        F.cross_entropy(network(images), labels).backward()
        optimizer.step()
    return (time.perf_counter() - start) / len(digits)


def stn_train(*overrides: str) -> dict[str, Any]:
    """Run `stn train` in a subprocess, and return its summary with the total wall time added."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "stn", "train", "trainer.accelerator=cpu", *overrides]
        start = time.perf_counter()
        # Run the command in this file's folder, so that it can import `PlainNetwork` from here.
        done = subprocess.run(
            [*command, f"output_dir={folder}"], cwd=HERE.parent, capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(done.stderr)
        seconds = time.perf_counter() - start
        return json.loads(Path(folder, "summary.json").read_text()) | {"command_seconds": seconds}


def epoch(options: argparse.Namespace) -> None:
    def ours(model: str) -> float:
        # Use the same batch size and optimizer as the plain torch baseline. Unlike the baseline's
        # time, the time of `stn train` includes validation, checkpoints and logged images.
        recipe = [f"model={model}", "optimizer=sgd", "optimizer.momentum=0", "trainer.max_epochs=1"]
        summary = stn_train("data=mnist", f"data.root={options.root}", *recipe)
        return summary["train_seconds"] / summary["train_samples_seen"]

    with tempfile.TemporaryDirectory() as folder:
        write_torchvision_layout(options.root, Path(folder))
        implementations = {
            "plain torch": partial(plain_epoch, Path(folder), options.workers),
            "stn train, torch's operators": partial(ours, f"{HERE.stem}.PlainNetwork"),
            "stn train": partial(ours, "tutorial"),
        }
        rounds = [
            [measure() for measure in implementations.values()] for _ in range(options.repeats)
        ]
    times = [statistics.median(column) for column in zip(*rounds, strict=True)]
    print("Time per epoch of the tutorial network (60,000 images):")
    for name, seconds in zip(implementations, times, strict=True):
        print(f"  {name:30}{60_000 * seconds:6.1f} s  {times[0] / seconds:5.2f}x")
    print(f"  Our kernels alone give a speed-up of {times[1] / times[2]:.2f}x.")


def step_and_compute_seconds(overrides: list[str]) -> tuple[float, float]:
    """Train a model, and return the mean seconds per step: in total, and for computation alone.

    Computation means the work that even a minimal training loop does: the forward pass, the loss,
    the backward pass and the optimizer step.
    """
    from lightning.pytorch.plugins import Precision

    from stn.models._parts import Classifier
    from stn.tasks import Classification
    from stn.training import compose, train

    compute_seconds = 0.0
    timestamps: list[tuple[float, float]] = []

    def timed(function: Callable[..., Any], sign: int) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal compute_seconds
            start = time.perf_counter()
            result = function(*args, **kwargs)
            # Don't count a forward pass in eval mode as computation. Such a pass only produces
            # images for the log, so it is overhead.
            if getattr(args[0], "training", True):
                compute_seconds += sign * (time.perf_counter() - start)
            if function.__name__ == "optimizer_step":
                timestamps.append((time.perf_counter(), compute_seconds))
            return result

        return call

    parts = [
        (Classifier, "forward", 1),
        (Classification, "loss", 1),
        (stn.nn, "penalty", 1),
        (torch.optim.AdamW, "zero_grad", 1),
        (Tensor, "backward", 1),
        # Lightning calls the functions above in a closure inside the optimizer step. Subtract the
        # closure's time, so that those functions are not counted twice.
        (Precision, "optimizer_step", 1),
        (Precision, "_wrap_closure", -1),
    ]
    with ExitStack() as stack:
        for owner, name, sign in parts:
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name), sign)))
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        no_evaluation = ["trainer.limit_val_batches=0", "trainer.limit_test_batches=0"]
        train(
            compose([*overrides, *no_evaluation, "trainer.accelerator=cpu", f"output_dir={folder}"])
        )
    step, compute = (
        (last - first) / (len(timestamps) - 1)
        for first, last in zip(timestamps[0], timestamps[-1], strict=True)
    )
    return step, compute


def overhead(options: argparse.Namespace) -> None:
    print("Overhead of data loading, Lightning and logging per training step of st_cnn:")
    for name in ("default run", "experiment=mnist"):
        overrides = [name, f"data.root={options.root}"] if "=" in name else []
        runs = [step_and_compute_seconds(overrides) for _ in range(options.repeats)]
        step, compute_seconds = map(statistics.median, zip(*runs, strict=True))
        print(
            f"  {name:23}{(step - compute_seconds) * 1e3:.1f} of {step * 1e3:.1f} ms: "
            f"{1 - compute_seconds / step:.1%}"
        )


def accuracy(options: argparse.Namespace) -> None:
    print("Test accuracy for each seed:")
    for name in ("experiment=mnist", "experiment=mnist_fast"):
        for seed in range(options.repeats):
            summary = stn_train(name, f"data.root={options.root}", f"seed={seed}")
            print(
                f"  {name:23}seed {seed}: {summary['test_accuracy']:.2%} after "
                f"{summary['train_seconds']:.1f} s of training, "
                f"{summary['command_seconds']:.1f} s in total",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--root", required=True, type=os.path.abspath, help="the MNIST folder")
    parser.add_argument(
        "--workers", type=int, default=0, help="the number of DataLoader workers for plain torch"
    )
    parser.add_argument("--repeats", type=int, default=3, help="the number of runs per measurement")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown parts {sorted(unknown)}; expected any of {', '.join(PARTS)}")
    print(f"{stn.backend()} backend, {torch.get_num_threads()} threads, torch {torch.__version__}")
    for part in (epoch, overhead, accuracy):
        if part.__name__ in (options.parts or PARTS):
            part(options)


if __name__ == "__main__":
    main()
