# @package _global_
# st_cnn on RTS, rotated, translated and scaled digits.
defaults:
  - /experiment/study/_st_cnn
  - _self_

data:
  distortion: {name: rts}
model:
  start: 0.7
trainer:
  max_epochs: 28
