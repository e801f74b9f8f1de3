# @package _global_
# The baseline for `registration_pair`. It predicts an affine transform, not a displacement field.
defaults:
  - /experiment/study/registration_pair
  - _self_

model:
  transform: affine
  penalties: {smoothness: 0.0}
