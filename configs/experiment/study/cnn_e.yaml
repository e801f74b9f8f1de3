# @package _global_
# A plain CNN on elastically distorted digits, for comparison with `st_cnn_e`.
defaults:
  - /experiment/study/_cnn
  - _self_

data:
  distortion: {name: e}
model:
  widths: [16, 32, 64]
  depth: 2
trainer:
  max_epochs: 8
