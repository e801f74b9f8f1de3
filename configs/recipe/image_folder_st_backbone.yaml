# @package _global_
# Shows a pretrained backbone whole photographs.
model:
  glimpses: auto
