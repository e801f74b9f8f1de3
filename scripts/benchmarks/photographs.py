"""Reproduce the table in docs/photographs.md on four public data sets of photographs.

The root folder must contain `bees`, `flowers`, `coins` and `hands`, each in a layout that
`data.root` accepts. Runs that already have results in the output folder are skipped.
"""

import argparse
import csv
import json
import logging
import random
import statistics
import time
from pathlib import Path
from typing import Any

from PIL import Image

from stn.training import choose, compose, predict, train

SETS = ("bees", "flowers", "coins", "hands")
_FROZEN = ["model=st_backbone", "model.pretrained=true", "model.freeze=true", "data.image_size=112"]
_ROWS = {
    "st_cnn": (["model=st_cnn"], 3),
    "cnn": (["model=cnn"], 3),
    "no_augmentation": (["data.augment=null"], 3),
    "angle": (["model.localizer=angle"], 1),
    "resnet18": ([*_FROZEN, "model.backbone=timm/resnet18.a1_in1k"], 1),
    "dinov2": ([*_FROZEN, "model.backbone=timm/vit_small_patch14_dinov2.lvd142m"], 1),
    "choose": ([], 1),
}


def _run(row: str, root: Path, folder: Path, seed: int) -> dict[str, Any]:
    if not (result := folder.with_suffix(".json")).exists():
        common = [f"data.root={root}", f"output_dir={folder}", f"seed={seed}"]
        wall, cpu = time.monotonic(), time.process_time()
        if row == "choose":
            summary = choose(compose(common, command="choose"))
        else:
            quiet = ["pictures=false", "trainer.enable_progress_bar=false"]
            summary = train(compose(["data=image_folder", *_ROWS[row][0], *common, *quiet]))
        summary |= {"seconds": time.monotonic() - wall, "cpu_seconds": time.process_time() - cpu}
        if root.name == "hands":
            summary["turned_accuracy"] = _accuracy_on_rotated_images(root, folder)
        result.write_text(json.dumps(summary))
    return json.loads(result.read_text())


def _accuracy_on_rotated_images(root: Path, run: Path) -> float:
    """Return the run's accuracy on its test images after rotating each by a random angle.

    Pillow does the rotation, and fills the corners with black.
    """
    rng, rotated = random.Random(0), run / "turned"
    with (run / "splits.csv").open(newline="") as file:
        names = [row["sample"] for row in csv.DictReader(file) if row["split"] == "test"]
    for name in names:
        (rotated / name).parent.mkdir(parents=True, exist_ok=True)
        image = Image.open(root / name).rotate(rng.uniform(0, 360), Image.Resampling.BILINEAR)
        image.save((rotated / name).with_suffix(".png"))
    overrides = [f"checkpoint={run}", f"input={rotated}", f"output={run}/turned.csv"]
    rows = predict(compose(overrides, command="predict"))
    return statistics.fmean(Path(path).parent.name == label for path, label, *_ in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--output", type=Path, default=Path("runs/photographs"))
    parser.add_argument("--rows", nargs="+", choices=_ROWS, default=_ROWS)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    parser.add_argument("--seeds", type=int, help="the maximum number of seeds per table row")
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("stn").setLevel(logging.INFO)
    for name in options.sets:
        for row in (row for row in options.rows if row != "angle" or name == "hands"):
            seeds = range(_ROWS[row][1])[: options.seeds]
            folders = [options.output / f"{name}_{row}_{seed}" for seed in seeds]
            runs = [_run(row, options.root / name, f, seed) for seed, f in enumerate(folders)]
            keys = ("test_accuracy", "test_confidence", "turned_accuracy", "seconds", "cpu_seconds")
            found = {key: [round(run[key], 3) for run in runs] for key in keys if key in runs[0]}
            print(f"RESULT {name} {row}: {json.dumps(found)}", flush=True)


if __name__ == "__main__":
    main()
