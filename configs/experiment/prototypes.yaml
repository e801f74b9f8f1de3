# @package _global_
# Sorts MNIST's digits into ten clusters, without labels.
defaults:
  - override /data: mnist
  - override /model: prototypes

trainer:
  max_epochs: 20
