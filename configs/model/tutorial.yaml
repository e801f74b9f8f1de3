# The network of PyTorch's spatial transformer tutorial. docs/zoo.md explains the options.
name: tutorial
