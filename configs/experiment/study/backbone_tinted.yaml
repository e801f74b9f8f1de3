# @package _global_
# The baseline of st_backbone_tinted: the backbone on the whole image.
defaults:
  - /experiment/study/st_backbone_tinted
  - _self_

model:
  glimpses: 0
  hidden: 96  # This gives the baseline at least as many parameters as st_backbone_tinted.
