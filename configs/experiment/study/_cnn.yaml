# @package _global_
# The plain CNN that docs/results.md uses as a baseline. It has no spatial transformer.
defaults:
  - /experiment/study/_training
  - _self_
  - override /model: cnn

model:
  widths: [16, 32, 64, 128]
  hidden: 192
