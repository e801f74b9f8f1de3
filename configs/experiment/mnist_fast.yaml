# @package _global_
# The quickest way to 99% accuracy on MNIST: a small st_cnn, trained for 1.5 epochs.
defaults:
  - override /data: mnist
  - override /model: st_cnn

data:
  batch_size: 128
model:
  # The digits are already centered, so a tiny localizer is enough to choose the region to sample.
  localizer_widths: [8]
  localizer_size: 8
  start: 0.8
  glimpse_size: 20
optimizer:
  lr: 1.0e-2
trainer:
  max_steps: 640
  check_val_every_n_epoch: 2
