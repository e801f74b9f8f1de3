# @package _global_
# Aligning a deformed and moved copy of a digit to the original digit.
defaults:
  - /experiment/study/_training
  - _self_
  - override /model: registration

data:
  distortion: {name: pair}
  batch_size: 64
model:
  widths: [16, 16, 32]
  # The smoothness penalty applies only to the model's displacement field, not to its affine step.
  # The baseline experiment, `registration_pair_affine`, has no such field and sets the weight to 0.
  penalties: {smoothness: 0.01}
task:
  metric: raw_mse
  padding_mode: zeros
  smoothness: 0.0
trainer:
  max_epochs: 1
