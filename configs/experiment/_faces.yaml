# @package _global_
# Shared settings of the experiments `faces` and `faces_cnn`, which predict 68 facial landmarks. See
# docs/keypoints.md.
defaults:
  - _self_
  - override /data: csv
  - override /task: keypoints
  - override /optimizer: muon

data:
  # The data set's official test split is not used, because all its images are also in the training
  # CSV file. A new test split is taken from that file instead.
  group: (.*)_\d+\.  # Finds the person in the file name, so each person stays in one split.
  image_size: 96
  resize: pad
  channels: 1
  augment:
    - {name: flip}
    - {name: affine, degrees: 20, scale: [0.8, 1.25], shift: 0.08}
    - {name: color}
task:
  # Errors are divided by the distance between these two points, the outer corners of the eyes.
  reference: [36, 45]
  threshold: 0.1
  pairs: [[0, 16], [1, 15], [2, 14], [3, 13], [4, 12], [5, 11], [6, 10], [7, 9], [17, 26], [18, 25],
    [19, 24], [20, 23], [21, 22], [31, 35], [32, 34], [36, 45], [37, 44], [38, 43], [39, 42], [40, 47],
    [41, 46], [48, 54], [49, 53], [50, 52], [55, 59], [56, 58], [60, 64], [61, 63], [65, 67]]
model:
  widths: [16, 32, 64, 64]
  normalize: image
trainer:
  max_epochs: 20
  check_val_every_n_epoch: 5
