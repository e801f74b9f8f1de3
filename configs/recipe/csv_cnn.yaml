# @package _global_
# As image_folder_cnn.
defaults:
  - image_folder_cnn
