# @package _global_
# The baseline of polar_r: cnn_r with the augmentation and training length of polar_r.
defaults:
  - /experiment/study/cnn_r
  - _self_

data:
  augment: {name: e, scale: [1.0, 1.0], sigma: 0.8}
trainer:
  max_epochs: 12
