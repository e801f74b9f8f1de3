# @package _global_
# Predicts facial landmarks. Set data.root=data/training_frames_keypoints.csv.
defaults:
  - /experiment/_faces
  - _self_
  - override /model: st_keypoints

model:
  glimpse_size: 48
  refine: affine
optimizer:
  localizer_lr_scale: 0.3
