# Parallel transformers, whose outputs one CNN reads. docs/zoo.md explains the options.
name: multi_st
