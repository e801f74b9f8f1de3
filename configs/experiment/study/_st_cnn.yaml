# @package _global_
# Shared settings for the experiments in this folder that use the st_cnn model.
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
