task:
  name: registration
  metric: mi
  smoothness: 0.04
  atlas: null
  atlas_labels: null
  labels: null
  label_weight: 2.0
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
optimizer:
  name: adamw
  lr: 0.02
  localizer_lr_scale: 1.0
  backbone_lr_scale: null
  weight_decay: 0.05
  betas:
  - 0.9
  - 0.99
  schedule: constant
  warmup: 0.15
data:
  batch_size: 8
  eval_batch_size: 256
  num_workers: 2
  val_size: 16
  test_size: 0.1
  split_seed: 0
  limit: 32
  distortion: pair
  augment: null
  balance: null
  name: mnist_sample
model:
  name: registration
  transform: diffeomorphic
  transform_options: {}
  localizer_widths:
  - 2
  localizer_features: 4
  localizer_size: null
  widths:
  - 2
  - 2
  stride: 2
  bounds: null
  penalties:
    identity: 0.0
    scale: 0.0
    bending: 0.0
    folding: 0.0
    smoothness: 0.01
    equivariance: 0.0
  padding_mode: zeros
trainer:
  max_epochs: 7
  max_steps: 8
  accelerator: cpu
  devices: 1
  num_nodes: 1
  strategy: auto
  precision: 32-true
  log_every_n_steps: 50
  enable_progress_bar: false
callbacks: {}
logger: {}
