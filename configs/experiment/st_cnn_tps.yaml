# @package _global_
# A thin-plate spline transformer on elastically distorted digits.
defaults:
  - override /data: mnist
  - override /model: st_cnn

data:
  distortion: {name: e}
model:
  transform: tps
  penalties: {bending: 0.01}
trainer:
  max_epochs: 1
