# @package _global_
# As image_folder_st_cnn.
defaults:
  - image_folder_st_cnn
