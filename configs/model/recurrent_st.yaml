# A GRU that reads one image region per step. docs/zoo.md explains the options.
name: recurrent_st
