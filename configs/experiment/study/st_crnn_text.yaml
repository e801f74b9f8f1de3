# @package _global_
# st_crnn, which straightens text and then reads it, on curved and slanted digit strings.
defaults:
  - /experiment/st_crnn
  - _self_
