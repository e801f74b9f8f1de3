# @package _global_
# A plain CNN on rotated digits, for comparison with the experiment `polar_r`. It is the experiment
# `cnn_r` with the augmentation and the number of epochs of `polar_r`.
defaults:
  - /experiment/study/cnn_r
  - _self_

data:
  augment: {name: e, scale: [1.0, 1.0], sigma: 0.8}
trainer:
  max_epochs: 12
