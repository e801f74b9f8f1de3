# Uses Muon to train a network from scratch on image files, and otherwise AdamW.
defaults:
  - adamw
  - _self_

name: auto
lr: auto
localizer_lr_scale: auto
backbone_lr_scale: auto
