# @package _global_
# The baseline for the experiment `st_cnn_p`: a CNN without a spatial transformer.
defaults:
  - /experiment/study/_cnn
  - _self_

data:
  distortion: {name: p}
model:
  widths: [16, 32, 64]
  depth: 2
trainer:
  max_epochs: 10
