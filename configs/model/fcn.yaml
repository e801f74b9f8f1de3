# A fully connected baseline. docs/zoo.md explains the options.
name: fcn
