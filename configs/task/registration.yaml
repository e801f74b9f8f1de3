# @package _global_
# Aligns one image to another. docs/registration.md explains the options.
defaults:
  - override /model: pyramid

task:
  name: registration
  # The similarity measure: `lncc+mse`, `lncc`, `mse`, `mi` or `raw_mse`. Use `mi` (mutual
  # information) for scans with different contrasts.
  metric: lncc+mse
  # The weight of the loss term that penalizes the displacement field's squared spatial gradient.
  smoothness: 0.04
  padding_mode: border  # How to fill positions outside the moving image.
  # A scan to use as the fixed image of every pair. By default, scans are paired with each other.
  atlas: null
  atlas_labels: null
  # How to find each scan's label map. For example, [images,labels] replaces `images` in the scan's
  # path with `labels`.
  labels: null
  label_weight: 2.0  # The weight of the Dice loss between the aligned label maps, if there are any.
