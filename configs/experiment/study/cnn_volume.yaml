# @package _global_
# The baseline for the experiment st_3d_volume: a 3D CNN without a spatial transformer.
defaults:
  - /experiment/study/_cnn
  - _self_

data:
  distortion: {name: volume, size: 40}
  batch_size: 64
model:
  widths: [4, 8, 16, 32]
  hidden: 128
trainer:
  max_epochs: 1
