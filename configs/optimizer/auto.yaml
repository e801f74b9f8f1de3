# Muon for a network that learns photographs from nothing, and otherwise AdamW.
defaults:
  - adamw
  - _self_

name: auto
lr: auto
localizer_lr_scale: auto
backbone_lr_scale: auto
