# The full MNIST set. It is downloaded if `data.root` does not hold it.
defaults:
  - _common
  - _self_

name: mnist
root: null  # The default is ~/.cache/stn/data/MNIST.
download: true
mirrors:
  - https://ossci-datasets.s3.amazonaws.com/mnist/
timeout: 20
