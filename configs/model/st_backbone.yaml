# Glimpses into a torchvision classifier. docs/zoo.md explains the options.
name: st_backbone
