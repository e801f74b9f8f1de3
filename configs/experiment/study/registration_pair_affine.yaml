# @package _global_
# The baseline for registration_pair, with an affine transform instead of the displacement field.
defaults:
  - /experiment/study/registration_pair
  - _self_

model:
  transform: affine
  penalties: {smoothness: 0.0}
