# @package _global_
# A spatial transformer and timm's smallest ResNet, on tinted Fashion-MNIST images with clutter.
defaults:
  - /experiment/study/_training
  - _self_
  - override /data: fashion_mnist
  - override /model: st_backbone

data:
  distortion: {name: tinted}
model:
  backbone: timm/test_resnet
  localizer: heatmap
  localizer_widths: [16]
  localizer_size: 48
  glimpse_size: 64
  start: 0.42
trainer:
  max_epochs: 4
