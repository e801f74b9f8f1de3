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
  # Only the displacement field is penalized. The baseline has only affine steps, and so has no
  # penalty.
  penalties: {smoothness: 0.01}
task:
  metric: raw_mse
  padding_mode: zeros
  smoothness: 0.0
trainer:
  max_epochs: 1
