# A spatial transformer in front of a fully connected network. docs/zoo.md explains the options.
name: st_fcn
