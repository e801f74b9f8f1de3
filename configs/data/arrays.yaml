# Images or volumes in a .npy or .npz file, with image_folder's settings.
defaults:
  - image_folder
