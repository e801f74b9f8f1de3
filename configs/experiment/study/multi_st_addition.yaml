# @package _global_
# Predicting the sum of two digits, with one transformer for each digit.
defaults:
  - /experiment/study/_training
  - _self_
  - override /model: multi_st

data:
  distortion: {name: addition}
model:
  separate: true
  localizer_widths: [16, 32, 64]
  localizer_features: 64
  start: 0.7
  glimpse_size: 16
  widths: [32, 32]
  depth: 2
trainer:
  max_epochs: 4
