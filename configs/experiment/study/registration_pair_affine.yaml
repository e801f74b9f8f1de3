# @package _global_
# The baseline of registration_pair: a second affine step replaces the displacement field.
defaults:
  - /experiment/study/registration_pair
  - _self_

model:
  transform: affine
  penalties: {smoothness: 0.0}
