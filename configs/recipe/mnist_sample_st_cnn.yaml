# @package _global_
# The default run: an st_cnn that learns to centre and straighten digits in half a minute.
model:
  glimpse_size: 24
  localizer_widths: [16, 32, 64]
  start: 0.7
  # The first teaches the angle. The second keeps the angle that all digits share upright.
  penalties: {equivariance: 3.0, identity: 0.05}
optimizer:
  lr: 7.0e-3
trainer:
  max_epochs: 11
