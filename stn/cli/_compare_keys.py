"""The keys, defaults and help of `stn compare`."""

from typing import Literal

from stn._base.keys import Keys, Names, Text


class CompareKeys(Keys):
    """example: stn compare sweep other_run format=latex output_dir=report

    Compares the runs in the given run folders and sweep folders, in their order.
    Runs that differ only in their seed form one row. A row shows the settings that
    differ, the number of seeds, the mean and standard deviation of each metric,
    the training time and the number of parameters.

      metric=         any metrics in summary.json or metrics.csv, as in
                      test_accuracy,train_loss. A name such as loss means its test
                      and validation values (default: the task's primary metric)
      format=         text, markdown or latex (default: text). The last two are
                      also written to compare.md or compare.tex
      output_dir=     the folder for that file, compare.csv and compare.png
                      (default: a new folder under outputs/)
      overwrite=true  replace those files if they exist
    """  # noqa: D415

    command = "compare"

    metric: Names = ()
    format: Literal["text", "markdown", "latex"] = "text"
    output_dir: Text | None = None
