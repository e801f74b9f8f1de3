# Spatial transformers crop regions for a backbone network. docs/zoo.md explains the options.
name: st_backbone
