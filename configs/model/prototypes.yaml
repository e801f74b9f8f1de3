# @package _global_
# Learns prototypes of unlabeled images. docs/prototypes.md explains the options.
model:
  name: prototypes
data:
  batch_size: 32
optimizer:
  localizer_lr_scale: 0.4
