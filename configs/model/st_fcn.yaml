# A spatial transformer in front of fcn. docs/zoo.md explains the options.
name: st_fcn
