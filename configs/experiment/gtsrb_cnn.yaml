# @package _global_
# The baseline of the gtsrb experiment: the same classifier on the whole image, with no transformer.
defaults:
  - /experiment/_gtsrb
  - _self_
  - override /model: cnn

model:
  hidden: 160
