# `stn eval`. The data is the checkpoint's own, unless data= or data.* overrides change it.
defaults:
  - trainer: default
  - _self_

trainer: {max_epochs: null, check_val_every_n_epoch: 1}  # nothing is trained
checkpoint: null
allow: []  # your own model, task and data classes that the checkpoint may import
split: null  # train, val, test or all; by default test, or all of new data without a test split
output_dir: null  # by default a new folder under outputs/
overwrite: false  # replace a report in that folder
mistakes: 32  # how many to draw
seed: 0  # matters only if a model or data set of your own is random
