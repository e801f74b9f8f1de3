"""The `key=value` options, defaults and help text of `stn compare`."""

from typing import Literal

from stn._base.keys import Keys, Names, Text


class CompareKeys(Keys):
    """example: stn compare sweep other_run format=latex output_dir=report

    Compares training runs. Each folder can hold one run or a sweep of runs.
    Runs that differ only in their seed form one row, and rows follow the order of
    the folders. A row shows the settings that differ, the number of seeds, each
    metric's mean and standard deviation, the training time and the number of
    parameters.

      metric=         names from summary.json or metrics.csv, such as
                      test_accuracy,train_loss. A name without a prefix, such as
                      loss, selects both its test and its validation value
                      (default: the task's primary metric)
      format=         text, markdown or latex (default: text). The last two are
                      also written to compare.md or compare.tex
      output_dir=     the folder for the output files, such as compare.csv and
                      compare.png (default: a new folder under outputs/)
      overwrite=true  replace those files if they exist
    """  # noqa: D415

    command = "compare"

    metric: Names = ()
    format: Literal["text", "markdown", "latex"] = "text"
    output_dir: Text | None = None
