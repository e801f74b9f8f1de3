# @package _global_
# The baseline of st_crnn_text: the recognizer alone.
defaults:
  - /experiment/st_crnn
  - _self_

model:
  rectify: false
