task:
  name: null
  metric: mi
data:
  name: mnist_sample
  batch_size: 8
  eval_batch_size: 256
  num_workers: 2
  val_size: 16
  test_size: 0.1
  min_test_per_class: 1
  split_seed: 0
  limit: 32
  distortion: pair
  augment: null
  balance: null
optimizer:
  name: adamw
  lr: 0.02
  localizer_lr_scale: 1.0
  backbone_lr_scale: null
  weight_decay: 0.05
  schedule: constant
  warmup: 0.15
  betas:
  - 0.9
  - 0.99
loss:
  label_smoothing: 0.1
  penalty_weight: 1.0
compile: false
cuda_graph: auto
model:
  name: registration
  transform: diffeomorphic
  widths:
  - 2
  - 2
  localizer_widths:
  - 2
  localizer_features: 4
  transform_options: {}
  localizer: null
  localizer_options: {}
  localizer_size: null
  stride: 2
  bounds: null
  penalties:
    identity: 0.0
    scale: 0.0
    bending: 0.0
    folding: 0.0
    smoothness: 0.0
    equivariance: 0.0
  padding_mode: zeros
trainer:
  max_epochs: 7
  max_steps: 8
  num_nodes: 1
  log_every_n_steps: 50
  enable_progress_bar: false
  check_val_every_n_epoch: 1
  accelerator: cpu
  devices: 1
  strategy: auto
  precision: 32-true
save:
  keep: best
  every_seconds: 60.0
  every_steps: null
callbacks: {}
logger: {}
tensorboard: false
suggested: []
seed: 0
output_dir: null
overwrite: false
resume: null
allow: []
init: null
channels_last: true
pictures: false
