# @package _global_
# A convolutional baseline on rotated, translated and scaled digits.
defaults:
  - override /data: mnist
  - override /model: cnn

data:
  distortion: {name: rts}
trainer:
  max_epochs: 1
