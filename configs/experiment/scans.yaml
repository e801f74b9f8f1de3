# @package _global_
# Learns to align the scans in `data.root` to each other. See docs/registration.md.
defaults:
  - _self_
  - override /data: image_folder
  - override /task: registration

data:
  batch_size: 2
  eval_batch_size: 2
optimizer:
  lr: 3.0e-3
  warmup: 0.05
trainer:
  max_epochs: -1
  max_steps: 2000
  check_val_every_n_epoch: 5
  gradient_clip_val: 1.0
