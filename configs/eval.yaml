# Settings of `stn eval`. It uses the checkpoint's data, unless you set data= or data.* keys.
defaults:
  - trainer: default
  - _self_

# Reset the trainer settings that apply only to training.
trainer: {max_epochs: null, check_val_every_n_epoch: 1}
checkpoint: null
allow: []  # Your own model, task and data classes that the checkpoint is allowed to import.
# The split to evaluate: `train`, `val`, `test` or `all`. The default is `test`. If you give new
# data that has no test split, the default is `all`.
split: null
output_dir: null  # By default, a new folder is created under outputs/.
overwrite: false  # If true, an existing report in output_dir is replaced.
mistakes: 32  # The report shows this many of the worst mistakes.
seed: 0  # The seed matters only if your own model or data set is random.
