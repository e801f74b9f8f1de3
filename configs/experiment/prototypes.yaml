# @package _global_
# Sorts digits into ten clusters, without labels. Add data=mnist_sample for the bundled digits.
defaults:
  - override /data: mnist
  - override /model: prototypes

data:
  distortion: {name: null}
