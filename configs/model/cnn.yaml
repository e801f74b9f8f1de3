# A CNN without a spatial transformer. docs/zoo.md explains the options.
name: cnn
