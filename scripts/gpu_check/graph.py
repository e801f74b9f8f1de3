"""Time `stn train` with its training step captured as a CUDA graph.

The script compares the step time with eager mode, and measures the time to 99% accuracy on MNIST.
"""

import importlib.util
import sys
import tempfile
from typing import Any

from gpu_check.journal import NOT_RUN_STATUS

SPEED_UP, ACCURACY, SECONDS = 4, 0.99, 2


def not_run(why: str) -> None:
    print(why)
    sys.exit(NOT_RUN_STATUS)


def run(*overrides: str) -> dict[str, Any]:
    from stn.training import compose, train

    quiet = ["pictures=false", "trainer.enable_progress_bar=false", f"trainer.accelerator={device}"]
    with tempfile.TemporaryDirectory() as folder:
        return train(compose([*overrides, *quiet, f"output_dir={folder}"]))


def seconds_per_step(graph: str) -> float:
    """Return the seconds per training step, for the given value of the `cuda_graph` setting.

    The time of a short training run is subtracted from that of a long run. The result therefore
    excludes warm-up and graph capture.
    """
    options = ["trainer.limit_val_batches=0", "trainer.limit_test_batches=0", f"cuda_graph={graph}"]
    lengths = (10, 10, 610) if device == "cuda" else (1, 1, 4)
    _, short, long = (run(*options, f"trainer.max_steps={steps}") for steps in lengths)
    return float(long["train_seconds"] - short["train_seconds"]) / (lengths[2] - lengths[1])


device, mnist = sys.argv[1:]
if not all(map(importlib.util.find_spec, ("hydra", "lightning", "pydantic"))):
    not_run("this step needs hydra, lightning and pydantic. Install them to run it.")
graph_setting = "true" if device == "cuda" else "auto"
eager, graphed = seconds_per_step("false"), seconds_per_step(graph_setting)
print(f"The default step: {eager * 1e3:.2f} ms eager, and {graphed * 1e3:.2f} ms as a graph")
missed_targets = [f"the graph's speed-up over eager mode is below {SPEED_UP}x"] * (
    eager < SPEED_UP * graphed
)
if mnist:
    options = ["experiment=mnist_fast", f"data.root={mnist}", "data.download=false"]
    run(
        *options, f"cuda_graph={graph_setting}", "trainer.max_steps=10"
    )  # This run compiles the kernels.
    summary = run(*options, f"cuda_graph={graph_setting}")
    accuracy, seconds = summary["test_accuracy"], summary["train_seconds"]
    print(f"experiment=mnist_fast: {accuracy:.2%} after {seconds:.2f} s of training")
    missed_targets += [f"training did not reach {ACCURACY:.0%} accuracy in {SECONDS} s"] * (
        accuracy < ACCURACY or seconds > SECONDS
    )
if missed_targets and device == "cuda":
    sys.exit("; ".join(missed_targets))
if not mnist:
    not_run("only the training step was timed. Pass --mnist to measure the time to 99% accuracy.")
