# @package _global_
# Aligns one image to another. docs/registration.md explains the options.
defaults:
  - override /model: pyramid

task:
  name: registration
  # The choices are lncc+mse (the default for a displacement field), lncc, mse and mi. Use mi for
  # scans of different contrasts.
  metric: null
  smoothness: null  # The weight of the displacement field's smoothness. The default is 0.04.
  # A scan to use as the fixed image of every pair. By default, subjects are paired with each other.
  atlas: null
  atlas_labels: null
  # With [images,labels], a label map's path is its scan's path with `images` replaced by `labels`.
  labels: null
  label_weight: 2.0  # The weight of the Dice loss.
