# A GRU that takes one glimpse per step. docs/zoo.md explains the options.
name: recurrent_st
