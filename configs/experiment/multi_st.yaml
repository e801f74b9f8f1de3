# @package _global_
# Predicting the sum of two digits, with one spatial transformer per digit.
defaults:
  - override /data: mnist
  - override /model: multi_st
  # Use Muon, because AdamW needs several epochs before it starts to learn the sums.
  - override /optimizer: muon

data:
  distortion: {name: addition}
model:
  separate: true
  start: 0.7
  glimpse_size: 16
  localizer_widths: [16, 32]
  widths: [32, 64]
optimizer:
  localizer_lr_scale: 0.3
trainer:
  max_epochs: 1
