# `stn train`. With no overrides: st_cnn on the MNIST sample, rotated, scaled and shifted.
defaults:
  - _self_
  - optimizer: adamw
  - data: mnist_sample
  - model: st_cnn
  - task: null  # by default the model's
  - trainer: default
  - callbacks: none
  - logger: none
  - optional trainer/_length@trainer: ${data}  # the length that suits the data
  - optional recipe: ${data}_${model}  # options that suit one model on one set: `stn list recipe`
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

task:
  name: null

seed: 0
output_dir: null  # the run folder; by default a new one under outputs/
resume: null  # a run folder to continue
allow: []  # with resume=, the code that a run of someone else may import
init: null  # a pretrained model or a checkpoint to fine-tune

loss:
  label_smoothing: 0.1
  penalty_weight: 1.0  # scales all of the model's penalties

# When to write last.ckpt, besides at the start and after every epoch.
save:
  every_seconds: 60
  every_steps: null

compile: false  # true, or the name of a torch.compile backend
cuda_graph: auto  # capture the whole step on a GPU where that is safe; or true, false
channels_last: true
tensorboard: false  # beside any logger
pictures: true  # warps.png, warps.gif, curves.png

hydra:
  output_subdir: null
  job:
    chdir: false
