# Several parallel transformers in front of one CNN. docs/zoo.md explains the options.
name: multi_st
