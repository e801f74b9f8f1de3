# Aligns the image, then predicts keypoints. docs/keypoints.md explains the options.
name: st_keypoints
