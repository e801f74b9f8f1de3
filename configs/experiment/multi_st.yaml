# @package _global_
# Adding two digits, with a transformer for each.
defaults:
  - override /data: mnist
  - override /model: multi_st

data:
  distortion: {name: addition}
model:
  separate: true
  transform: similarity
  start: 0.8
  localizer_widths: [16, 32]
  widths: [16, 32, 64]
trainer:
  max_epochs: 1
