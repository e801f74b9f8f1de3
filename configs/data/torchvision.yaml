# One of torchvision's classification sets, such as data.dataset=CIFAR10.
defaults:
  - _common
  - _self_

name: torchvision
dataset: null
root: null  # The default is ~/.cache/stn/data.
download: false
options: {}  # Arguments for the data set's class, such as {split: letters} for EMNIST.
image_size: null
channels: null
resize: stretch
cache_mb: 256
