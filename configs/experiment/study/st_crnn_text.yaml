# @package _global_
# The rectifier and its recognizer, on curved and slanted strings of digits.
defaults:
  - /experiment/st_crnn
  - _self_
