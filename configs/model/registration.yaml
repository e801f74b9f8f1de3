# Aligns pairs of images or volumes, without labels. docs/zoo.md explains the options.
name: registration
