# Your own files: a folder per class, a CSV file of paths and labels, or .npy/.npz arrays.
defaults:
  - _common
  - _self_
  - override /optimizer@_global_.optimizer: auto

name: files
root: null
val_root: null  # a split that is kept elsewhere, in any layout
test_root: null
copies: null  # which samples count as copies: near (the default), exact or none
batch_size: 32
eval_batch_size: 64
# For each `auto`, the data suggests a value: see docs/photographs.md.
group: auto  # a regular expression: files whose paths give the same match stay in one split
group_column: auto  # or a CSV column, or an array, that names each sample's group
augment: auto
test_size: auto
image_size: auto  # or N, [H,W] or [D,H,W]; null is the size that all samples share
channels: null  # by default from the data
resize: stretch  # or pad, crop
value_range: null  # [black,white]; by default from the data
form: null  # sform or qform, for scans in whose header the two differ
skip_unreadable: false
cache_mb: 256  # a set that is larger once resized streams from disk
# For a CSV file: where its paths start, and its headings if they are not recognized.
image_dir: null
val_image_dir: null
test_image_dir: null
encoding: null  # if it has no byte-order mark; by default UTF-8
path_column: null
label_column: null
target_columns: null  # those with numbers to predict, as [a,b] or all; for arrays, their names
# For arrays.
labels: null  # the labels of a .npy file; by default labels.npy beside it
layout: null  # such as NHWC, where the shape doesn't tell
