# Several spatial transformers in parallel, then one CNN. docs/zoo.md explains the options.
name: multi_st
