# @package _global_
# The study's CNN, which reads the whole image.
defaults:
  - /experiment/study/_training
  - _self_
  - override /model: cnn

model:
  widths: [16, 32, 64, 128]
  hidden: 192
