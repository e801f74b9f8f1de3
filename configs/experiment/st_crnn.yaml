# @package _global_
# Straightening and reading curved, slanted digit strings.
# For a baseline that does not straighten them, set `model.rectify=false`.
defaults:
  - override /data: mnist
  - override /model: st_crnn
  - override /optimizer: muon

data:
  distortion: {name: text}
  batch_size: 32
  val_size: 3000
model:
  glimpse_size: [24, 96]
  start: [[0.9, 0, 0], [0, 0.7, 0]]
optimizer:
  localizer_lr_scale: 0.1
trainer:
  max_epochs: 2
  check_val_every_n_epoch: 2
