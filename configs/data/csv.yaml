# A CSV file of image paths and labels. It has the same settings as data=image_folder.
defaults:
  - image_folder
