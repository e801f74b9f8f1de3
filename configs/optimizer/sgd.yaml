# SGD whose rate falls tenfold after each third of the run, as in Jaderberg et al.
name: sgd
lr: 0.01
localizer_lr_scale: 0.1  # the localizer's rate, as a multiple of lr
backbone_lr_scale: null  # the same for a backbone
weight_decay: 0.0
momentum: 0.9
nesterov: false
schedule: step  # or one_cycle, cosine, constant
warmup: 0.15  # one_cycle's share of the steps for rising to lr
