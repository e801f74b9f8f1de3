# Images or volumes in a .npy or .npz file. The keys are those of image_folder.
defaults:
  - image_folder
