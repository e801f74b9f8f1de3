# @package _global_
# Classifying 3D (extruded) digits that are rotated and shifted in a volume.
defaults:
  - override /data: mnist
  - override /model: st_3d

data:
  distortion: {name: volume, size: 40}
  batch_size: 32
  val_size: 1000
model:
  glimpse_size: [16, 24, 24]
  localizer_size: 10
  start: 0.8
trainer:
  max_steps: 600
