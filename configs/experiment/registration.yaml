# @package _global_
# Aligning a deformed and moved digit to its original, without labels.
defaults:
  - override /data: mnist
  - override /model: registration

data:
  distortion: {name: pair}
  batch_size: 32
model:
  widths: [16, 16, 32]
trainer:
  max_steps: 500
