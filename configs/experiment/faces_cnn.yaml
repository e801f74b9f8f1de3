# @package _global_
# The baseline of the faces experiment: the same network on the whole image, with no transformer.
defaults:
  - /experiment/_faces
  - _self_
  - override /model: cnn
