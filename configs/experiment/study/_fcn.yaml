# @package _global_
# The study's fully connected network.
defaults:
  - /experiment/study/_training
  - _self_
  - override /model: fcn

model:
  widths: [384, 192]
data:
  batch_size: 1024  # Muon's cost per step is large beside a dense network's
optimizer:
  lr: 2.5e-2
trainer:
  max_epochs: 40
