"""The keys, defaults and help of `stn compare`."""

from stn._base.keys import Keys, Text


class CompareKeys(Keys):
    """example: stn compare sweep other_run output_dir=report

    Compares the runs in the given run folders and sweep folders. Runs that differ
    only in their seed form a group. For each group, it prints and plots the mean
    and standard deviation of the task's primary metric, such as accuracy.

      output_dir=     the folder for compare.csv and compare.png (default: a new
                      folder under outputs/)
      overwrite=true  replace those files if they exist
    """  # noqa: D415

    command = "compare"

    output_dir: Text | None = None
