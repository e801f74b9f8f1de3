# @package _global_
# A transformer and a fully connected classifier on rotated, translated and scaled digits.
defaults:
  - override /data: mnist
  - override /model: st_fcn

data:
  distortion: {name: rts}
trainer:
  max_epochs: 3
