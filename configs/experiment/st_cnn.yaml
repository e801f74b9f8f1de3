# @package _global_
# A spatial transformer and a CNN on rotated, shifted and scaled digits.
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
  # The equivariance penalty teaches the localizer to predict how each digit is rotated. The
  # identity penalty stops the localizer from adding the same arbitrary offset to every predicted
  # angle.
  penalties: {equivariance: 3.0, identity: 0.05}
trainer:
  max_epochs: 1
