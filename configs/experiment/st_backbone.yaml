# @package _global_
# A glimpse into a ResNet, on tinted clothes among clutter. Try model.pretrained=true.
defaults:
  - override /data: fashion_mnist
  - override /model: st_backbone

data:
  distortion: {name: tinted}
  val_size: 1000
model:
  glimpse_size: 32
  start: 0.7
optimizer:
  lr: 2.0e-3
  localizer_lr_scale: 2.0
trainer:
  max_steps: 250
