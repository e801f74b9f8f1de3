# @package _global_
# The `st_cnn` model on all of MNIST, undistorted.
defaults:
  - override /data: mnist
  - override /model: st_cnn

data:
  batch_size: 128
  augment: {name: rts, degrees: 10, scale: [0.9, 1.1], shift: 2}
model:
  localizer_widths: [8, 16]
  localizer_size: 14
  start: 0.85
  glimpse_size: 24
optimizer:
  lr: 1.0e-2
trainer:
  max_epochs: 5
