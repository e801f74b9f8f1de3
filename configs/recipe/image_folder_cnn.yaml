# @package _global_
# Leaves the shape of cnn to the data.
model:
  normalize: auto
  widths: auto
  average: auto
