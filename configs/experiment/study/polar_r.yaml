# @package _global_
# The polar transformer on R. Its baseline is cnn_r.
defaults:
  - /experiment/study/_recipe
  - _self_
  - override /model: polar

data:
  distortion: {name: r}
model:
  glimpse_size: [24, 12]
trainer:
  max_epochs: 5
