# @package _global_
# Learns to align a distorted digit with its original, without labels.
defaults:
  - override /data: mnist
  - override /model: registration

data:
  distortion: {name: pair}
  batch_size: 32
model:
  widths: [16, 16, 32]
task:
  metric: raw_mse
  padding_mode: zeros
  smoothness: 0.015
trainer:
  max_steps: 500
