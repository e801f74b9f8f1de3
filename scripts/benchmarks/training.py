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
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import stn
from stn.data._mnist import FILES, MNIST

PARTS = ("epoch", "overhead", "accuracy")
STEPS, WARM_UP = 140, 10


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
    mnist = MNIST.open(root, download=False)
    (folder / "MNIST/raw").mkdir(parents=True)
    parts = [
        t[mnist.splits[split]] for split in ("train", "test") for t in (mnist.images, mnist.labels)
    ]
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


def stn_train(*overrides: str, backend: str | None = None) -> dict[str, Any]:
    """The summary of `stn train` in a process of its own, with the command's whole time."""
    environment = os.environ | ({"STN_BACKEND": backend} if backend else {})
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "stn", "train", "trainer.accelerator=cpu", *overrides]
        start = time.perf_counter()
        done = subprocess.run(
            [*command, f"output_dir={folder}"], env=environment, capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(done.stderr)
        seconds = time.perf_counter() - start
        return json.loads(Path(folder, "summary.json").read_text()) | {"command_seconds": seconds}


def medians(rivals: dict[str, Callable[[], float]], repeats: int) -> dict[str, float]:
    rounds = [{name: measure() for name, measure in rivals.items()} for _ in range(repeats)]
    return {name: statistics.median(times[name] for times in rounds) for name in rivals}


def epoch(root: str, repeats: int) -> None:
    def ours(backend: str | None) -> float:
        # The same batch size and optimiser. Validation, checkpoints and pictures are included.
        recipe = ["model=tutorial", "optimizer=sgd", "optimizer.momentum=0", "trainer.max_epochs=1"]
        summary = stn_train("data=mnist", f"data.root={root}", *recipe, backend=backend)
        return summary["train_seconds"] / summary["train_samples_seen"]

    with tempfile.TemporaryDirectory() as folder:
        write_torchvision_layout(root, Path(folder))
        times = medians(
            {
                "plain torch": lambda: plain_epoch(Path(folder), 0),
                "plain torch, 1 worker": lambda: plain_epoch(Path(folder), 1),
                "stn train, reference": lambda: ours("reference"),
                "stn train": lambda: ours(None),
            },
            repeats,
        )
    fastest_plain = min(seconds for name, seconds in times.items() if "plain" in name)
    print("An epoch of the tutorial network, per 60,000 digits:")
    for name, seconds in times.items():
        print(f"  {name:24}{60_000 * seconds:6.2f} s  {fastest_plain / seconds:5.2f}x")
    print(f"  The kernels give {times['stn train, reference'] / times['stn train']:.2f}x of that.")


def _mean_step(clock: list[float]) -> float:
    return (clock[-1] - clock[WARM_UP]) / (len(clock) - 1 - WARM_UP)


def overhead(root: str, repeats: int) -> None:
    """Compare a step inside `train` with the same step in a bare loop on one ready batch."""
    from stn.training import DataModule, Learner, compose, train
    from stn.training._models import build_model, describe_model
    from stn.training._optimizer import make_optimizer

    def bare(config: dict[str, Any]) -> float:
        data = DataModule(config["data"])
        batch = data.prepare(next(iter(data.train_dataloader())), "cpu", training=True)
        model = build_model(describe_model(config["model"], data.input_shape, 10))
        task = Learner(model, config).task
        optimizer = make_optimizer(model, config["optimizer"] | {"lr": 1e-4}, fused=True)
        clock = []
        for _ in range(STEPS):
            optimizer.zero_grad()
            task.loss(batch.inputs, model(batch.inputs), batch.targets).backward()
            optimizer.step()
            clock.append(time.perf_counter())
        return _mean_step(clock)

    def whole(config: dict[str, Any]) -> float:
        clock: list[float] = []
        hook = register_optimizer_step_post_hook(lambda *_: clock.append(time.perf_counter()))
        with tempfile.TemporaryDirectory() as folder, hook:
            train(config | {"output_dir": folder})
        return _mean_step(clock)

    print("A step of st_cnn:")
    for name, overrides in (
        ("experiment=mnist", ["experiment=mnist", f"data.root={root}"]),
        ("default run (RTS)", []),
    ):
        short = [f"trainer.max_steps={STEPS}", "pictures=false", "trainer.limit_test_batches=0"]
        config = compose([*overrides, *short, "trainer.accelerator=cpu"])
        times = medians({f.__name__: partial(f, config) for f in (bare, whole)}, 2 * repeats + 1)
        print(
            f"  {name:20}{times['whole'] * 1e3:6.2f} ms, bare loop {times['bare'] * 1e3:.2f} ms: "
            f"data, Lightning and logging take {1 - times['bare'] / times['whole']:.1%}"
        )


def accuracy(root: str, repeats: int) -> None:
    print("Test accuracy, a run per seed:")
    for name in ("default run", "experiment=mnist", "experiment=mnist_fast"):
        overrides = [name, f"data.root={root}"] if "=" in name else []
        for seed in range(repeats):
            summary = stn_train(*overrides, f"seed={seed}")
            print(
                f"  {name:23}seed {seed}: {summary['test_accuracy']:.2%} after "
                f"{summary['train_seconds']:.1f} s of training, "
                f"{summary['command_seconds']:.1f} s in all",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--root", required=True, help="a folder with MNIST's four IDX files")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if strays := set(options.parts) - set(PARTS):
        parser.error(f"unknown parts {sorted(strays)}; expected any of {', '.join(PARTS)}")
    print(f"{stn.backend()} backend, {torch.get_num_threads()} threads, torch {torch.__version__}")
    for part in (epoch, overhead, accuracy):
        if part.__name__ in (options.parts or PARTS):
            part(options.root, options.repeats)


if __name__ == "__main__":
    main()
