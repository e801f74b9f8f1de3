# A convolutional baseline. docs/zoo.md explains the options.
name: cnn
