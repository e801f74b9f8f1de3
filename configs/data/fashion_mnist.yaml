# Fashion-MNIST, read from data.root or downloaded.
defaults:
  - _common
  - _self_

name: fashion_mnist
root: null  # The default is ~/.cache/stn/data/FashionMNIST.
download: true
mirrors:
  - http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/
timeout: 20
