# @package _global_
# The study's fully connected network.
defaults:
  - /experiment/study/_training
  - _self_
  - override /model: fcn

model:
  widths: [384, 192]
data:
  # Muon's step is costly compared with a fully connected network, so use large batches.
  batch_size: 1024
optimizer:
  lr: 2.5e-2
trainer:
  max_epochs: 40
