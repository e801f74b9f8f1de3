# `stn predict`
checkpoint: null
allow: []  # your own model and task classes, if the checkpoint names them
input: null  # a picture, a folder of pictures, or a .npy/.npz array
output: null  # a CSV file; by default the rows are printed
output_dir: predictions  # for a task that writes files, such as masks
transforms: null  # a JSON Lines file for what each transformer predicted
straightened: null  # a folder for what each transformer made of its input
straightened_size: null  # N or [H,W]: sample those at this size, from the files' full resolution
top_k: 1  # of a classifier: this many labels, the likeliest first
min_confidence: 0.0  # a picture with less gets an empty label
skip_unreadable: false
layout: null  # of an array, such as NHWC, where its shape doesn't tell
value_range: null  # [black,white] of the input, if it is not stored like the training data
batch_size: 64
device: cpu
