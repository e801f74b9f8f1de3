task:
  name: null
seed: 0
output_dir: null
resume: null
allow: []
init: null
loss:
  label_smoothing: 0.1
  penalty_weight: 1.0
save:
  every_seconds: 60
  every_steps: null
compile: false
cuda_graph: auto
channels_last: true
tensorboard: false
pictures: false
data:
  batch_size: 16
  eval_batch_size: 256
  num_workers: 2
  val_size: 0.1
  test_size: 0.1
  split_seed: 0
  limit: 70
  distortion:
    name: rts
  augment: null
  balance: null
  name: mnist_sample
model:
  name: st_cnn
  transform: affine
  glimpse_size: null
  localizer: conv
  localizer_widths:
  - 4
  localizer_features: 8
  localizer_size: null
  refine: null
  inner: null
  widths:
  - 4
  - 4
  depth: 1
  hidden: 4
  dropout: 0.2
  steps: null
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
optimizer:
  name: adamw
  lr: 0.005
  localizer_lr_scale: 1.0
  backbone_lr_scale: null
  weight_decay: 0.05
  betas:
  - 0.9
  - 0.99
  schedule: one_cycle
  warmup: 0.15
trainer:
  max_epochs: 3
  max_steps: -1
  accelerator: cpu
  devices: 1
  num_nodes: 1
  strategy: auto
  precision: 32-true
  log_every_n_steps: 50
  enable_progress_bar: false
callbacks:
  ema:
    _target_: stn.training.callbacks.MovingAverage
    decay: 0.99
  early_stopping:
    _target_: lightning.pytorch.callbacks.EarlyStopping
    monitor: headline
    mode: null
    patience: 3
    min_delta: 0.0
logger: {}
