# Your own files: a folder per class, a CSV file of paths and labels, or .npy/.npz arrays.
defaults:
  - _common
  - _self_
  - override /optimizer@_global_.optimizer: auto

name: files
root: null
val_root: null  # The path of a separately stored validation split, in any supported layout.
test_root: null
copies: null  # How to detect duplicate samples: near (the default), exact or none.
batch_size: 32
eval_batch_size: 64
# Each `auto` is replaced by a value chosen for the data. See docs/photographs.md.
group: auto  # A regular expression. Files whose paths give the same match stay in one split.
group_column: auto  # Alternatively, the CSV column or array that names each sample's group.
augment: auto
test_size: auto
# The image size in pixels: N, [H,W] or [D,H,W]. With null, the samples are not resized, and must
# all have the same size.
image_size: auto
channels: null  # By default, the number of channels is taken from the data.
resize: stretch  # The choices are stretch, pad and crop.
value_range: null  # The pixel values for [black,white]. By default, they come from the data.
form: null  # The NIfTI matrix to use (sform or qform) if the two in a scan's header differ.
skip_unreadable: false
cache_mb: 256  # Data that is larger than this after resizing is streamed from disk.
# For a CSV file: the folders that its paths are relative to, its encoding, and its column headings.
# The headings are needed only if they are not recognized automatically.
image_dir: null
val_image_dir: null
test_image_dir: null
encoding: null  # This applies to a file without a byte-order mark. The default is UTF-8.
path_column: null
label_column: null
# The CSV columns with numbers to predict, as [a,b] or all. For arrays, this gives names to the
# target columns.
target_columns: null
# The remaining settings are for .npy and .npz files.
labels: null  # The labels file for a .npy file. The default is labels.npy in the same folder.
layout: null  # The order of the axes, such as NHWC. Set it if the array's shape is ambiguous.
