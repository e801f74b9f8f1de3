# @package _global_
# st_fcn on RTS, rotated, translated and scaled digits.
defaults:
  - /experiment/study/_st_fcn
  - _self_

data:
  distortion: {name: rts}
model:
  start: 0.7
