# @package _global_
# The baseline of st_crnn_text: the text recognizer without a spatial transformer.
defaults:
  - /experiment/st_crnn
  - _self_

model:
  rectify: false
