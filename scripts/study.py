"""Train and test the models in docs/results.md, and write the tables of that page.

You can stop this script at any time, and the same command resumes the work. If you start it several
times in parallel, the processes divide the runs among themselves.
"""

from __future__ import annotations

import argparse
import os
import re
from pathlib import Path

from stn._checkpoints import pretrained
from studies import runs, tables


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("filter", nargs="?", default="", help="run only the experiments that match this regex")
    add("--mnist", type=os.path.abspath, help="the MNIST folder (default: download the data)")
    add(
        "--fashion-mnist",
        type=os.path.abspath,
        help="the Fashion-MNIST folder (default: download the data)",
    )
    add("--out", type=Path, default=Path("outputs/study"), help="the parent of the run folders")
    add("--no-test", action="store_true", help="skip the test set, for tuning hyperparameters")
    add("--publish", action="store_true", help="update the repository's docs and pretrained models")
    options = parser.parse_args()
    roots = {"mnist": options.mnist, "fashion_mnist": options.fashion_mnist}

    for run in runs.all_runs(options.out):
        if re.search(options.filter, run.folder.name):
            run.advance(roots, test=not options.no_test)

    finished = [run for run in runs.all_runs(options.out) if run.result()]
    results = [result for run in finished if (result := run.result())]
    if options.publish:
        results = tables.publish(results, Path(__file__).parents[1] / "docs")
        for run in finished:
            if run.shipped_as:
                pretrained.path_of(run.shipped_as).write_bytes(run.weights.read_bytes())
    text = "\n\n".join(tables.render(results).values())
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "results.md").write_text(text + "\n")
    print(text)


if __name__ == "__main__":
    main()
