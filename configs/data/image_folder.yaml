# Your own files: a folder per class, a CSV file of paths and labels, or .npy/.npz arrays.
defaults:
  - _common
  - _self_
  - override /optimizer@_global_.optimizer: auto

name: files
root: null
val_root: null  # The path of separate validation data, in any form that `root` accepts.
test_root: null
# Which samples count as duplicates: `near` (very similar ones; the default), `exact` (identical
# ones) or `none`. Duplicates are kept in the same split.
copies: null
batch_size: 32
eval_batch_size: 64
# For each setting that is `auto`, a value is chosen to suit the data. See docs/photographs.md.
# Samples of the same group, such as all images of one patient, always stay in the same split.
# `group` is a regular expression. The text that it matches in a file's path is the group's name.
group: auto
group_column: auto  # An alternative to `group`: a CSV column or array with the group names.
augment: auto
test_size: auto
# The size in pixels to which the samples are resized: one number for all sides, [H,W] or [D,H,W].
# With `null`, the samples are not resized, and must all have the same size.
image_size: auto
channels: null  # By default, the number of channels is taken from the data.
resize: stretch  # How to fit a sample to `image_size`: `stretch`, `pad` or `crop`.
# The two pixel values that represent black and white, such as `[0,4095]`. By default, they are
# inferred from the data.
value_range: null
# A NIfTI header has two voxel-to-world matrices. If they differ, set this to `sform` or `qform` to
# choose one of them.
form: null
skip_unreadable: false
cache_mb: 256  # If the resized data needs more megabytes than this, it is streamed from disk.
# The next settings are for CSV files. Image paths in the file `root` are relative to `image_dir`.
# Likewise, `val_image_dir` applies to `val_root`, and `test_image_dir` applies to `test_root`.
image_dir: null
val_image_dir: null
test_image_dir: null
encoding: null  # The text encoding, UTF-8 by default. A byte-order mark in the file overrides it.
# The headings of the columns that hold the image paths and the labels. By default, these columns
# are detected automatically.
path_column: null
label_column: null
# The CSV columns that hold the numbers to predict: a list such as `[a,b]`, or `all`. If the data is
# in .npy or .npz arrays, the list gives names to the columns of the target array.
target_columns: null
# The remaining settings are for .npy and .npz files.
labels: null  # The labels file for a .npy file. The default is labels.npy in the same folder.
layout: null  # The order of the axes, such as NHWC. Set it if the array's shape is ambiguous.
