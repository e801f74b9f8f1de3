# @package _global_
# The baseline for the experiment st_cnn_rts: a plain CNN on the same digits.
defaults:
  - /experiment/study/_cnn
  - _self_

data:
  distortion: {name: rts}
  augment: {name: e, scale: [1.0, 1.0], sigma: 0.8}
trainer:
  max_epochs: 32
