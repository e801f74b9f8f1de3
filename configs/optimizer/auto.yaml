# Uses Muon when training from scratch on image files. Otherwise uses AdamW.
defaults:
  - adamw
  - _self_

name: auto
lr: auto
localizer_lr_scale: auto
backbone_lr_scale: auto
