# @package _global_
# Aligning one image to another. docs/registration.md explains the options.
defaults:
  - override /model: pyramid

task:
  name: registration
  metric: null  # lncc+mse for a field; or lncc, mse; mi for two contrasts
  smoothness: null  # of a field; by default 0.04
  atlas: null  # the fixed scan of every pair; by default subjects are paired with each other
  atlas_labels: null
  labels: null  # [images,labels] finds a scan's label map by that change to its path
  label_weight: 2.0  # of Dice in the loss
