# @package _global_
# Applies by itself to st_cnn on the MNIST sample, unless ~recipe: small, and quick to straighten digits.
model:
  transform: similarity
  start: 0.7
  glimpse_size: 20
  localizer_widths: [16, 32, 64]
  widths: [16, 32]
  # The first teaches the angle. The second keeps the angle that all digits share upright.
  penalties: {equivariance: 3.0, identity: 0.05}
