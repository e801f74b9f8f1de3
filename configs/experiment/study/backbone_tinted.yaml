# @package _global_
# The baseline of st_backbone_tinted: the backbone on the whole canvas.
defaults:
  - /experiment/study/st_backbone_tinted
  - _self_

model:
  glimpses: 0
  hidden: 96  # so that it has no fewer parameters
