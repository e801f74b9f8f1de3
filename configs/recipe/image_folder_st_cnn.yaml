# @package _global_
# Leaves the shape of st_cnn, and how far its transformer may go, to the data.
defaults:
  - image_folder_cnn
  - _self_

model:
  transform: auto
  glimpse_size: auto
  bounds: auto
  padding_mode: auto
