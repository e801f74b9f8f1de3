# Transformers that crop regions for a torchvision classifier. docs/zoo.md explains the options.
name: st_backbone
