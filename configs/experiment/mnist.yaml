# @package _global_
# st_cnn on the full, undistorted MNIST set.
defaults:
  - override /data: mnist
  - override /model: st_cnn

data:
  batch_size: 128
trainer:
  max_epochs: 6
