# Aligns to the mean shape, then places the points. docs/keypoints.md explains the options.
name: st_keypoints
