# @package _global_
# Sorts unlabeled images into clusters, and aligns them. docs/prototypes.md explains the options.
defaults:
  - override /model: prototypes

task:
  name: clustering
  # A folder with one image per class, such as cat.png. The images start the prototypes, and their
  # names become the names of the clusters.
  examples: null
