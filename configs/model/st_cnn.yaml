# A spatial transformer in front of cnn. docs/zoo.md explains the options.
name: st_cnn
