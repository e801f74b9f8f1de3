# @package _global_
# A plain CNN on rotated digits, for comparison with the experiment `polar_r`. It extends the
# experiment `cnn_r`, but uses the same augmentation and number of epochs as `polar_r`.
defaults:
  - /experiment/study/cnn_r
  - _self_

data:
  augment: {name: e, scale: [1.0, 1.0], sigma: 0.8}
trainer:
  max_epochs: 12
