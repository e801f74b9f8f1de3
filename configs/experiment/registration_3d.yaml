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
  penalties: {smoothness: 0.003}
trainer:
  max_steps: 400
