# @package _global_
# polar_r with a classifier that ignores the angle, as in its paper.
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
