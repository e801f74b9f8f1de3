# @package _global_
# A transformer and a CNN on rotated, translated and scaled digits.
defaults:
  - override /data: mnist
  - override /model: st_cnn

data:
  distortion: {name: rts}
model:
  transform: similarity
  glimpse_size: 24
  localizer_widths: [16, 32, 64]
  start: 0.7
  # The first teaches the angle. The second keeps the angle that all digits share upright.
  penalties: {equivariance: 3.0, identity: 0.05}
trainer:
  max_epochs: 1
