# @package _global_
# Reads three digits in a cluttered image by cropping one digit at a time.
defaults:
  - override /data: mnist
  - override /model: recurrent_st
  - override /optimizer: muon

data:
  distortion: {name: sequence}
  batch_size: 64
model:
  transform: attention
  localizer: heatmap
  localizer_widths: [32]
  start: 0.26
  bounds: [0.1, 0.1, 0.2]
  glimpse_size: 24
  widths: [24, 48, 96]
optimizer:
  localizer_lr_scale: 1.0
trainer:
  max_steps: 400
