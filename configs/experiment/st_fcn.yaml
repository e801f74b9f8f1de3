# @package _global_
# A spatial transformer and fully connected classifier on rotated, shifted and scaled digits.
defaults:
  - override /data: mnist
  - override /model: st_fcn

data:
  distortion: {name: rts}
trainer:
  max_epochs: 3
