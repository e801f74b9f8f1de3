# @package _global_
# The study's fully connected transformer and classifier.
defaults:
  - /experiment/study/_training
  - _self_
  - override /model: st_fcn

model:
  localizer_widths: [192, 128, 64]
  localizer_size: 21
  start: 0.75
  glimpse_size: 20
  widths: [384, 256]
data:
  # Muon's update is slow compared with such a small network, so use large batches to take fewer
  # steps.
  batch_size: 1024
optimizer:
  lr: 2.5e-2
trainer:
  max_epochs: 40
