# @package _global_
# A fully connected baseline on rotated, translated and scaled digits.
defaults:
  - override /data: mnist
  - override /model: fcn

data:
  distortion: {name: rts}
trainer:
  max_epochs: 3
