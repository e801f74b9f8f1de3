# @package _global_
# The shared settings of `gtsrb` and `gtsrb_cnn` (German traffic signs). See docs/traffic-signs.md.
defaults:
  - _self_
  - override /data: image_folder
  - override /optimizer: muon

recipe: false
data:
  test_root: ${data.root}/../../Final_Test/GT-final_test.csv
  # Each physical sign appears in 30 video frames, which form a track. This pattern matches the
  # class and track numbers in a file's path, so that each track stays in one split.
  group: \d+/\d+
  image_size: 32
  batch_size: 128
  balance: sqrt
  augment:
    - {name: affine, degrees: 12, scale: [0.85, 1.15], shift: 0.07, stretch: 0.08, shear: 0.1, padding_mode: border}
    - {name: color, brightness: 1.5, contrast: 0.5, saturation: 0.5, tint: 0.12, gamma: 0.3}
    - {name: erase, size: 0.3, p: 0.3}
    - {name: noise, sigma: 0.04, p: 0.3}
    - {name: blur, sigma: 1.1, p: 0.5}
model:
  normalize: log
  widths: [32, 64, 96]
  depth: 2
  dropout: 0.2
optimizer:
  localizer_lr_scale: 0.3
trainer:
  max_epochs: 20
  precision: auto
  check_val_every_n_epoch: 2
save:
  # Keep the final weights instead of those with the best validation score. On this data, a high
  # score early in the run is only luck.
  keep: last
