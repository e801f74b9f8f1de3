# @package _global_
# Aligning volumes, without labels.
defaults:
  - override /data: mnist
  - override /model: registration

data:
  distortion: {name: volume_pair}
  batch_size: 8
  val_size: 200
model:
  localizer_widths: [8, 16]
  localizer_size: 14
  widths: [8, 16]
  stride: 4
task:
  metric: raw_mse
  padding_mode: zeros
  smoothness: 0.005
trainer:
  max_steps: 400
