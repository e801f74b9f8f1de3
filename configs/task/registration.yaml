# @package _global_
# Aligns one image to another. docs/registration.md explains the options.
defaults:
  - override /model: pyramid

task:
  name: registration
  # The choices are lncc+mse, lncc, mse, mi and raw_mse. Use mi for scans of different contrasts.
  metric: lncc+mse
  smoothness: 0.04  # The weight of the displacement field's squared gradient in the loss.
  padding_mode: border  # How to fill positions outside the moving image.
  # A scan to use as the fixed image of every pair. By default, subjects are paired with each other.
  atlas: null
  atlas_labels: null
  # With [images,labels], a label map's path is its scan's path with `images` replaced by `labels`.
  labels: null
  label_weight: 2.0  # The weight of the Dice loss.
