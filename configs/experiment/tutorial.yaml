# @package _global_
# The network of PyTorch's spatial transformer tutorial, on rotated digits.
defaults:
  - override /data: mnist
  - override /model: tutorial

data:
  distortion: {name: r}
optimizer:
  localizer_lr_scale: 0.2
trainer:
  max_epochs: 1
