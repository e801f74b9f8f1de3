# @package _global_
# As image_folder_st_backbone.
defaults:
  - image_folder_st_backbone
