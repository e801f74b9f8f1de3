"""Aligning a whole set of images: motion correction of a series, or a template of separate files.

`align.py` runs these parts in order:

- `listing.py` finds the inputs, and opens them as `Frames` (`frames.py`), which are read one at a
  time. A series comes from `nifti_series.py`, `tiff_series.py` or an array (`stack.py`).
- `options.py` checks the other arguments.
- `fit.py` finds the template, and fits each frame to it.
- `store.py` keeps each frame's alignment. `unfinished.py` lets an interrupted run continue.
- `motion.py` converts the alignments to a table of parameters.
- `results.py` writes the outputs, with `resampling.py` and `figure.py`.

`applying.py` applies the saved alignments to other images, for `stn apply`.
"""
