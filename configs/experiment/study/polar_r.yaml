# @package _global_
# The polar transformer on rotated digits (R). Its classifier also gets the angle that each row of
# the polar image corresponds to.
defaults:
  - /experiment/study/_training
  - _self_
  - override /model: polar

data:
  distortion: {name: r}
  augment: {name: e, scale: [1.0, 1.0], sigma: 0.8}
model:
  oriented: true
  max_radius: 0.9
  glimpse_size: [24, 12]
  localizer_widths: [8]
  widths: [24, 48, 96]
trainer:
  max_epochs: 12
