"""Reproduce the table in docs/prototypes.md: clustering accuracy without labels.

Each run is a `stn train` command of its own, on one thread, and its CPU time includes starting
Python, reading the data and drawing the figures. The accuracy is measured on the test split. Runs
that already have results in the output folder are skipped.
"""

import argparse
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

# The GTSRB classes: limits of 60 and 100 km/h, no passing, priority at the next intersection, no
# entry, general caution, road work and ahead only.
_SIGNS = (3, 7, 9, 11, 17, 18, 25, 35)
_TITLES = {"digits": "Bundled digits", "mnist": "MNIST", "signs": "Eight kinds of traffic sign"}


def _data_settings(name: str, arguments: argparse.Namespace) -> list[str]:
    if name == "digits":
        return ["model=prototypes", "data=mnist_sample", "data.distortion=none"]
    if name == "mnist":
        local = [f"data.root={arguments.mnist}"] if arguments.mnist else []
        return ["experiment=prototypes", *local]
    root = _split_signs(arguments.gtsrb, arguments.output / "signs")
    return [
        "model=prototypes",
        f"model.count={len(_SIGNS)}",
        "data=image_folder",
        f"data.root={root}",
    ]


def _split_signs(source: Path, root: Path) -> Path:
    """Copy the signs into `train` and `test` folders, with every fifth track in `test`.

    A track is a series of frames of one physical sign. Its number starts each file's name.
    """
    for sign in _SIGNS:
        if not (files := sorted((source / f"{sign:05d}").glob("*.ppm"))):
            sys.exit(f"{source} has no images of class {sign:05d}; check --gtsrb")
        for file in files:
            folder = root / ("train" if int(file.name[:5]) % 5 else "test") / file.parent.name
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / file.name)
    return root


def _run(settings: list[str], folder: Path) -> dict[str, float]:
    """Train once, and return the test accuracy in percent and the CPU seconds."""
    if not (result := folder.with_suffix(".json")).exists():
        command = [sys.executable, "-m", "stn", "train", *settings, f"output_dir={folder}"]
        command += [
            "trainer.accelerator=cpu",
            "trainer.enable_progress_bar=false",
            "overwrite=true",
        ]
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        subprocess.run(command, check=True, env=environment, stdout=sys.stderr)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        accuracy = json.loads((folder / "summary.json").read_text())["test_accuracy"]
        result.write_text(json.dumps({"accuracy": 100 * accuracy, "seconds": seconds}))
    return json.loads(result.read_text())


def main() -> None:
    """Run the chosen rows, and print them as a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the folder for the runs")
    parser.add_argument("--rows", nargs="+", choices=_TITLES, default=list(_TITLES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--mnist", type=Path, help="MNIST's folder; by default it is downloaded")
    parser.add_argument("--gtsrb", type=Path, help="GTSRB's training images, a folder per class")
    arguments = parser.parse_args()
    if "signs" in arguments.rows and arguments.gtsrb is None:
        parser.error("the row `signs` needs --gtsrb")

    print("| Data | Mean accuracy | Each seed | CPU seconds per run |\n|---|---:|---:|---:|")
    for name in arguments.rows:
        settings = _data_settings(name, arguments)
        runs = [
            _run([*settings, f"seed={seed}"], arguments.output / f"{name}_{seed}")
            for seed in arguments.seeds
        ]
        accuracy, seconds = (statistics.mean(run[key] for run in runs) for key in runs[0])
        each = ", ".join(f"{run['accuracy']:.2f}" for run in runs)
        print(f"| {_TITLES[name]} | {accuracy:.2f}% | {each} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
