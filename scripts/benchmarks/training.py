"""Time whole training on MNIST: an epoch against plain torch, overheads, and the way to 99%.

    python scripts/benchmarks/training.py --root FOLDER_WITH_MNIST [epoch] [overhead] [accuracy]

Run it on an idle machine. Rivals alternate, and each figure is the median of the repeats.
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
    """The layers of `model=tutorial`, on torch's own operators."""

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
    """Seconds per sample of an epoch as PyTorch's tutorial trains it."""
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
    """The summary of `stn train` in a process of its own, with the command's whole time."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "stn", "train", "trainer.accelerator=cpu", *overrides]
        start = time.perf_counter()
        # Started here, the command can import PlainNetwork.
        done = subprocess.run(
            [*command, f"output_dir={folder}"], cwd=HERE.parent, capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(done.stderr)
        seconds = time.perf_counter() - start
        return json.loads(Path(folder, "summary.json").read_text()) | {"command_seconds": seconds}


def epoch(options: argparse.Namespace) -> None:
    def ours(model: str) -> float:
        # The same batch size and optimizer. Validation, checkpoints and pictures are included.
        recipe = [f"model={model}", "optimizer=sgd", "optimizer.momentum=0", "trainer.max_epochs=1"]
        summary = stn_train("data=mnist", f"data.root={options.root}", *recipe)
        return summary["train_seconds"] / summary["train_samples_seen"]

    with tempfile.TemporaryDirectory() as folder:
        write_torchvision_layout(options.root, Path(folder))
        rivals = {
            "plain torch": partial(plain_epoch, Path(folder), options.workers),
            "stn train, torch's operators": partial(ours, f"{HERE.stem}.PlainNetwork"),
            "stn train": partial(ours, "tutorial"),
        }
        rounds = [[measure() for measure in rivals.values()] for _ in range(options.repeats)]
    times = [statistics.median(column) for column in zip(*rounds, strict=True)]
    print("An epoch of the tutorial network, per 60,000 digits:")
    for name, seconds in zip(rivals, times, strict=True):
        print(f"  {name:30}{60_000 * seconds:6.1f} s  {times[0] / seconds:5.2f}x")
    print(f"  The kernels give {times[1] / times[2]:.2f}x of that.")


def step_and_work(overrides: list[str]) -> tuple[float, float]:
    """Seconds per step over a whole run, and those of them that a bare loop would spend too."""
    from lightning.pytorch.plugins import Precision

    from stn.models._parts import Classifier
    from stn.tasks import Classification
    from stn.training import compose, train

    work = 0.0
    marks: list[tuple[float, float]] = []

    def timed(function: Callable[..., Any], sign: int) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal work
            start = time.perf_counter()
            result = function(*args, **kwargs)
            if getattr(args[0], "training", True):  # a forward pass for a picture is logging
                work += sign * (time.perf_counter() - start)
            if function.__name__ == "optimizer_step":
                marks.append((time.perf_counter(), work))
            return result

        return call

    parts = [
        (Classifier, "forward", 1),
        (Classification, "loss", 1),
        (stn.nn, "penalty", 1),
        (torch.optim.AdamW, "zero_grad", 1),
        (Tensor, "backward", 1),
        # The optimizer's step, less the closure in which Lightning runs all of the above.
        (Precision, "optimizer_step", 1),
        (Precision, "_wrap_closure", -1),
    ]
    with ExitStack() as stack:
        for owner, name, sign in parts:
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name), sign)))
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        untested = ["trainer.limit_val_batches=0", "trainer.limit_test_batches=0"]
        train(compose([*overrides, *untested, "trainer.accelerator=cpu", f"output_dir={folder}"]))
    step, worked = (
        (last - first) / (len(marks) - 1) for first, last in zip(marks[0], marks[-1], strict=True)
    )
    return step, worked


def overhead(options: argparse.Namespace) -> None:
    print("Data, Lightning and logging in a step of st_cnn:")
    for name in ("default run", "experiment=mnist"):
        overrides = [name, f"data.root={options.root}"] if "=" in name else []
        runs = [step_and_work(overrides) for _ in range(options.repeats)]
        step, work = map(statistics.median, zip(*runs, strict=True))
        print(f"  {name:23}{(step - work) * 1e3:.1f} of {step * 1e3:.1f} ms: {1 - work / step:.1%}")


def accuracy(options: argparse.Namespace) -> None:
    print("Test accuracy, a run per seed:")
    for name in ("experiment=mnist", "experiment=mnist_fast"):
        for seed in range(options.repeats):
            summary = stn_train(name, f"data.root={options.root}", f"seed={seed}")
            print(
                f"  {name:23}seed {seed}: {summary['test_accuracy']:.2%} after "
                f"{summary['train_seconds']:.1f} s of training, "
                f"{summary['command_seconds']:.1f} s in all",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--root", required=True, type=os.path.abspath, help="holds MNIST's files")
    parser.add_argument("--workers", type=int, default=0, help="of the plain script's loader")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if strays := set(options.parts) - set(PARTS):
        parser.error(f"unknown parts {sorted(strays)}; expected any of {', '.join(PARTS)}")
    print(f"{stn.backend()} backend, {torch.get_num_threads()} threads, torch {torch.__version__}")
    for part in (epoch, overhead, accuracy):
        if part.__name__ in (options.parts or PARTS):
            part(options)


if __name__ == "__main__":
    main()
