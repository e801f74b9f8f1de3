# Images or volumes in a .npy or .npz file. The keys are the same as for `data=image_folder`.
defaults:
  - image_folder
