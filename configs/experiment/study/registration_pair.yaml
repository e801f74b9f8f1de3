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
trainer:
  max_epochs: 1
