# A CSV file of paths and labels. The keys are those of image_folder.
defaults:
  - image_folder
