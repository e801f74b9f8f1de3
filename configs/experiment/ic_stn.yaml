# @package _global_
# One transformer, applied four times to projectively distorted digits.
defaults:
  - override /data: mnist
  - override /model: ic_stn

data:
  distortion: {name: p}
model:
  localizer_size: 20
optimizer:
  localizer_lr_scale: 0.2
trainer:
  max_epochs: 1
