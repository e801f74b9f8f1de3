# @package _global_
# The baseline for st_backbone_tinted: the same ResNet without a transformer.
defaults:
  - /experiment/study/st_backbone_tinted
  - _self_

model:
  glimpses: 0
  hidden: 96  # This gives the baseline at least as many parameters as st_backbone_tinted.
