# A spatial transformer in front of a CNN. docs/zoo.md explains the options.
name: st_cnn
