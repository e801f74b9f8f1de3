# @package _global_
# Shared settings for the `fcn_*` experiments, which use a fully connected network.
defaults:
  - /experiment/study/_training
  - _self_
  - override /model: fcn

model:
  widths: [384, 192]
data:
  # Use large batches to reduce the number of optimizer steps. A step of the Muon optimizer is slow
  # compared with the forward and backward passes of this small network.
  batch_size: 1024
optimizer:
  lr: 2.5e-2
trainer:
  max_epochs: 40
