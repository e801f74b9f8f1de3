# @package _global_
# Applies one spatial transformer four times in a row to projectively distorted digits.
defaults:
  - /experiment/study/_training
  - _self_
  - override /model: ic_stn

data:
  distortion: {name: p}
model:
  localizer_size: 20
trainer:
  max_epochs: 6
