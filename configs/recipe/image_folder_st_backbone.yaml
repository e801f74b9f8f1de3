# @package _global_
# Suits a pretrained backbone to a few hundred photographs.
model:
  glimpses: auto
  earlier_maps: auto
  keep_statistics: auto
