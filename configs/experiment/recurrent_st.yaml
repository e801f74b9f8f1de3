# @package _global_
# Reading three digits among clutter, one glimpse at a time.
defaults:
  - override /data: mnist
  - override /model: recurrent_st

data:
  distortion: {name: sequence}
  batch_size: 32
model:
  transform: attention
  start: 0.5
  penalties: {scale: 0.05}
optimizer:
  lr: 3.0e-3
trainer:
  max_epochs: 1
