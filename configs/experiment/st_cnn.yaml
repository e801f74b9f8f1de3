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
  # The equivariance penalty teaches the localizer each digit's angle. The identity penalty stops it
  # from rotating all digits by the same extra angle.
  penalties: {equivariance: 3.0, identity: 0.05}
trainer:
  max_epochs: 1
