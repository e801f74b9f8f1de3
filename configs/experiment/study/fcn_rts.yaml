# @package _global_
# The baseline for `st_fcn_rts`: a fully connected network without a spatial transformer.
defaults:
  - /experiment/study/_fcn
  - _self_

data:
  distortion: {name: rts}
  augment: {name: e, scale: [1.0, 1.0], sigma: 0.8}
model:
  widths: [192, 192]
trainer:
  max_epochs: 70
