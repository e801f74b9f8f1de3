# @package _global_
# The `st_crnn` model on curved and slanted digit strings. It straightens the text, then reads it.
defaults:
  - /experiment/st_crnn
  - _self_
