# What the data suggests: Muon for a new network on image files, and otherwise AdamW.
defaults:
  - adamw
  - _self_

name: auto
lr: auto
localizer_lr_scale: auto
backbone_lr_scale: auto
