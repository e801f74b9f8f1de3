# @package _global_
# The study's fully connected network.
defaults:
  - /experiment/study/_training
  - _self_
  - override /model: fcn

model:
  widths: [384, 192]
data:
  # Muon's update is slow compared with such a small network, so use large batches to take fewer
  # steps.
  batch_size: 1024
optimizer:
  lr: 2.5e-2
trainer:
  max_epochs: 40
