# @package _global_
# The baseline for the experiment `gtsrb`: its classifier alone, without the spatial transformer.
defaults:
  - /experiment/_gtsrb
  - _self_
  - override /model: cnn

model:
  hidden: 160
