# @package _global_
# The study's transformer and CNN.
defaults:
  - /experiment/study/_training
  - _self_
  - override /model: st_cnn

model:
  localizer_widths: [16, 32, 64]
  localizer_size: 21
  start: 0.75
  glimpse_size: 16
  widths: [32, 64]
  depth: 2
  hidden: 192
