# @package _global_
# The baseline of gtsrb: its classifier on the whole image, with no transformer.
defaults:
  - /experiment/_gtsrb
  - _self_
  - override /model: cnn

model:
  hidden: 160
