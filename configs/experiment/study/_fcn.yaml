# @package _global_
# The fully connected network that the fcn_* experiments of the study share.
defaults:
  - /experiment/study/_training
  - _self_
  - override /model: fcn

model:
  widths: [384, 192]
data:
  # A step of the Muon optimizer is slow compared with the forward and backward passes of this small
  # network. Large batches reduce the number of steps.
  batch_size: 1024
optimizer:
  lr: 2.5e-2
trainer:
  max_epochs: 40
