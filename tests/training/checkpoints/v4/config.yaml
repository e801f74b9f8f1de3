task:
  name: null
data:
  name: mnist_sample
  batch_size: 16
  eval_batch_size: 256
  num_workers: 2
  val_size: 0.1
  test_size: 0.1
  min_test_per_class: 1
  split_seed: 0
  limit: 70
  distortion:
    name: rts
  augment: null
  balance: null
optimizer:
  name: adamw
  lr: 0.005
  localizer_lr_scale: 1.0
  backbone_lr_scale: null
  weight_decay: 0.05
  schedule: one_cycle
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
  name: st_cnn
  widths:
  - 4
  - 4
  hidden: 16
  localizer_widths:
  - 4
  localizer_features: 8
  dropout: 0.2
  localizer: conv
  transform: affine
  glimpse_size: null
  localizer_options: {}
  localizer_size: null
  refine: null
  inner: null
  depth: 1
  average: false
  steps: null
  head: null
  transform_options: {}
  start: null
  bounds: null
  penalties:
    identity: 0.0
    scale: 0.0
    bending: 0.0
    folding: 0.0
    smoothness: 0.0
    equivariance: 0.0
  mode: bilinear
  padding_mode: zeros
  antialias: false
  normalize: null
  views: 1
trainer:
  max_epochs: 3
  max_steps: -1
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
