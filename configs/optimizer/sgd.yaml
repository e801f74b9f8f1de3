# SGD. The learning rate is divided by 10 after each third of training, as in Jaderberg et al.
name: sgd
lr: 0.01
localizer_lr_scale: 0.1  # The localizer's learning rate, as a multiple of lr.
backbone_lr_scale: null  # The backbone's learning rate, as a multiple of lr. `null` means 1.
weight_decay: 0.0
momentum: 0.9
nesterov: false
schedule: step  # The choices are `one_cycle`, `cosine`, `step` and `constant`.
warmup: 0.15  # For `one_cycle`: the fraction of all steps that the learning rate takes to reach lr.
