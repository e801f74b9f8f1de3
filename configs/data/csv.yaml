# A CSV file of image paths and labels, with image_folder's settings.
defaults:
  - image_folder
