# @package _global_
# A fully connected network on cluttered digits, without a transformer.
defaults:
  - /experiment/study/_fcn
  - _self_

data:
  distortion: {name: cluttered}
model:
  widths: [96, 256]
trainer:
  max_epochs: 70
