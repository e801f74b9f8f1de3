# The network of PyTorch's spatial transformer tutorial. docs/zoo.md explains the options.
name: tutorial
transform: affine
transform_options: {}
start: null
bounds: null
penalties: {identity: 0.0, scale: 0.0, bending: 0.0, folding: 0.0, smoothness: 0.0, equivariance: 0.0}
mode: bilinear
padding_mode: zeros
antialias: false
