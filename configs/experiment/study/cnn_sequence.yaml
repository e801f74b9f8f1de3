# @package _global_
# The baseline for the experiment `recurrent_st_sequence`: a CNN without a spatial transformer.
defaults:
  - /experiment/study/_cnn
  - _self_

data:
  distortion: {name: sequence}
  batch_size: 64
model:
  widths: [16, 16, 32, 64, 64]
  steps: 3
trainer:
  max_epochs: 30
