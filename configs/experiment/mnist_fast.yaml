# @package _global_
# The quickest way to 99% on the full MNIST set: two epochs of a small st_cnn.
defaults:
  - override /data: mnist
  - override /model: st_cnn

data:
  batch_size: 128
model:
  localizer_widths: [8, 16]
  localizer_size: 14
  localizer_features: 32
  start: 0.85
  glimpse_size: 24
optimizer:
  lr: 1.0e-2
trainer:
  max_epochs: 2
