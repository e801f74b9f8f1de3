"""The training runs behind docs/results.md, and the code to start, resume and test each run."""

from __future__ import annotations

import fcntl
import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import stn
from stn._base.configs import builtin_configs
from stn._base.files import write_text
from stn._checkpoints import pretrained
from stn._checkpoints.format import LAST
from stn._checkpoints.opening import open_checkpoint
from stn.cli._console import console
from stn.training import DataModule, compose, evaluate, train
from stn.training._config.catalog import config_files
from studies.windows import multiply_adds, window_metrics

Result = dict[str, Any]

SEEDS = dict.fromkeys(
    ("st_cnn_rts", "st_cnn_cluttered", "recurrent_st_sequence", "st_backbone_tinted", "polar_r"), 3
)
SHIPPED = {
    **{f"st_cnn_{name}": f"st_cnn_mnist_{name}" for name in ("r", "rts", "p", "e")},
    "st_cnn_cluttered": "st_cnn_mnist_cluttered",
    "st_fcn_rts": "st_fcn_mnist_rts",
    "multi_st_addition": "multi_st_mnist_addition",
    "polar_r": "polar_mnist_r",
    "ic_stn_p": "ic_stn_mnist_p",
    "recurrent_st_sequence": "recurrent_st_mnist_sequence",
    "registration_pair": "registration_mnist_pair",
    "st_crnn_text": "st_crnn_mnist_text",
}


@dataclass(frozen=True)
class Run:
    name: str
    seed: int
    folder: Path

    @property
    def shipped_as(self) -> str | None:
        """The name under which this run's weights are published, or None if they are not.

        Only the run with seed 0 is published, so that test results don't influence the choice of
        weights.
        """
        return SHIPPED.get(self.name) if self.seed == 0 else None

    @property
    def weights(self) -> Path:
        return self.folder / f"weights{pretrained.SUFFIX}"

    def result(self) -> Result | None:
        path = self.folder / "result.json"
        return json.loads(path.read_text()) if path.exists() else None

    def advance(self, roots: Mapping[str, str | None], test: bool) -> None:
        """Train the model, and test it if `test` is true.

        Do nothing if the run already has a test result, or if another process is working on it.
        """
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with self.folder.with_suffix(".lock").open("w") as lock, console():
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return
            if self.result():
                return
            overrides = [f"experiment=study/{self.name}", f"seed={self.seed}"]
            root = roots[compose(overrides)["data"]["name"]]
            data = [f"data.root={root}"] if root else []
            summary = self._train([*overrides, *data, "trainer.limit_test_batches=0"])
            print(f"{self.folder.name}: validation error {_error(summary, 'val'):.4g}", flush=True)
            if test:
                self._test(summary, data)

    def _train(self, overrides: list[str]) -> Result:
        if (self.folder / LAST).exists():
            return train(compose([*overrides, f"resume={self.folder}"]))
        # Delete the folder and start again. A run that was killed before its first step may have
        # left the folder behind without a checkpoint.
        shutil.rmtree(self.folder, ignore_errors=True)
        return train(compose([*overrides, f"output_dir={self.folder}"]))

    def _test(self, summary: Result, data: list[str]) -> None:
        """Evaluate the model on the test set, and write result.json.

        The test uses the weights file in its published format, so that users who load that file
        get exactly the same result.
        """
        pretrained.write_weights(self.weights, open_checkpoint(self.folder))
        overrides = [f"checkpoint={self.weights}", f"output_dir={self.folder / 'test'}", *data]
        report = evaluate(compose([*overrides, "overwrite=true"], command="eval"))
        checkpoint, model = open_checkpoint(self.folder), stn.load(self.weights)
        result: Result = {
            "experiment": self.name,
            "seed": self.seed,
            "parameters": summary["parameters"],
            "train_samples": summary["train_samples_seen"],
            "val_error": _error(summary, "val"),
            "test_error": _error(report, "test"),
            "test_samples": report["test_samples"],
            "multiply_adds": multiply_adds(model, checkpoint["input_shape"]),
            **window_metrics(model, DataModule(checkpoint["config"]["data"])),
            **{
                k: round(report[k], 5) for k in ("test_error_before", "test_overlap") if k in report
            },
        }
        write_text(self.folder / "result.json", json.dumps(result))


def _error(summary: Result, split: str) -> float:
    """Return the error on `split`.

    For registration, it is the mean squared error. For text, it is the percentage of wrong words.
    For other tasks, it is the percentage of wrong labels.
    """
    if f"{split}_error" in summary:
        return round(summary[f"{split}_error"], 6)
    name = "word_accuracy" if f"{split}_word_accuracy" in summary else "accuracy"
    return round(100 - 100 * summary[f"{split}_{name}"], 3)


def all_runs(out: Path) -> list[Run]:
    return [
        Run(name, seed, out / f"{name}-{seed}")
        for name in config_files(builtin_configs(), "experiment/study")
        for seed in range(SEEDS.get(name, 1))
    ]
