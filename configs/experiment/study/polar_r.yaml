# @package _global_
# The polar transformer network on rotated digits (the distortion `r`).
# Each row of the polar image shows one angle. The classifier gets these angles as an extra input.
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
