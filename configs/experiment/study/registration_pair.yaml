# @package _global_
# Aligning a deformed and moved digit to its original.
defaults:
  - /experiment/study/_training
  - _self_
  - override /model: registration

data:
  distortion: {name: pair}
  batch_size: 64
model:
  widths: [16, 16, 32]
  # The study penalizes only the flow, so that the affine steps of its baseline cost nothing.
  penalties: {smoothness: 0.01}
task:
  metric: raw_mse
  padding_mode: zeros
  smoothness: 0.0
trainer:
  max_epochs: 1
