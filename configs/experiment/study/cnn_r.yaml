# @package _global_
# The baseline for the experiment st_cnn_r: a plain CNN on rotated digits.
defaults:
  - /experiment/study/_cnn
  - _self_

data:
  distortion: {name: r}
model:
  widths: [16, 32, 64]
  depth: 2
trainer:
  max_epochs: 14
