# @package _global_
# A spatial transformer and a ResNet on Fashion-MNIST with added clutter.
# To start from a pretrained ResNet, set `model.pretrained=true`.
defaults:
  - override /data: fashion_mnist
  - override /model: st_backbone

data:
  distortion: {name: tinted}
  val_size: 1000
model:
  localizer: heatmap
  localizer_widths: [16]
  localizer_size: 48
  glimpse_size: 32
  start: 0.42
optimizer:
  lr: 2.0e-3
trainer:
  max_steps: 250
