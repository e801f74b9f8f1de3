# 12,000 MNIST digits that come with the package, rotated, scaled and shifted.
defaults:
  - _common
  - _self_

name: mnist_sample
distortion:
  name: rts
