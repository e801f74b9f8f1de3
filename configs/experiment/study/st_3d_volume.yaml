# @package _global_
# The `st_3d` model on digits extruded to 3D. The model rotates each volume and sums it over depth.
defaults:
  - /experiment/study/_training
  - _self_
  - override /model: st_3d

data:
  distortion: {name: volume, size: 40}
  batch_size: 64
model:
  glimpse_size: [16, 20, 20]
  localizer_size: 14
  localizer_widths: [16, 32]
  start: 0.8
trainer:
  max_epochs: 1
