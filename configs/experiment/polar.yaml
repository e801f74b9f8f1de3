# @package _global_
# The polar transformer on rotated digits.
defaults:
  - override /data: mnist
  - override /model: polar

data:
  distortion: {name: r}
model:
  glimpse_size: [24, 12]
trainer:
  max_steps: 500
