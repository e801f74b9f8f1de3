# Your own files: a folder per class, a CSV file of paths and labels, or .npy/.npz arrays.
defaults:
  - _common
  - _self_
  - override /optimizer@_global_.optimizer: auto

name: files
root: null
val_root: null  # The path of separate validation data, in any form that `root` accepts.
test_root: null
copies: null  # How to detect duplicate samples: `near` (the default), `exact` or `none`.
batch_size: 32
eval_batch_size: 64
# For each setting that is `auto`, a value is chosen to suit the data. See docs/photographs.md.
# Samples of the same group, such as one patient, always stay in the same split.
group: auto  # A regular expression. The text that it matches in a file's path names the group.
group_column: auto  # Instead of `group`: the CSV column or array that names each sample's group.
augment: auto
test_size: auto
# The image size in pixels: N, [H,W] or [D,H,W]. With `null`, the samples are not resized, and
# must all have the same size.
image_size: auto
channels: null  # By default, the number of channels is taken from the data.
resize: stretch  # How to fit a sample to `image_size`: `stretch`, `pad` or `crop`.
value_range: null  # The pixel values of [black,white]. By default, they are taken from the data.
form: null  # Which matrix of a NIfTI header to use if its two matrices differ: `sform` or `qform`.
skip_unreadable: false
cache_mb: 256  # If the resized data needs more megabytes than this, it is streamed from disk.
# For a CSV file: the folders that its paths are relative to, its encoding, and its column headings.
# The headings are needed only if they are not recognized automatically.
image_dir: null
val_image_dir: null
test_image_dir: null
encoding: null  # The default is UTF-8. If the file has a byte-order mark, that mark decides.
path_column: null
label_column: null
# The CSV columns that hold the numbers to predict: a list such as `[a,b]`, or `all`. If the data is
# in .npy or .npz arrays, the list gives names to the columns of the target array.
target_columns: null
# The remaining settings are for .npy and .npz files.
labels: null  # The labels file for a .npy file. The default is labels.npy in the same folder.
layout: null  # The order of the axes, such as NHWC. Set it if the array's shape is ambiguous.
