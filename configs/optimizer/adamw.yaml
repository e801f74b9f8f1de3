# AdamW with a warm-up and a cosine decay.
name: adamw
lr: 5.0e-3
localizer_lr_scale: 1.0  # the localizer's rate, as a multiple of lr
backbone_lr_scale: null  # the same for a backbone
weight_decay: 0.05  # not on biases and normalization layers
betas: [0.9, 0.99]
schedule: one_cycle  # or cosine, step, constant
warmup: 0.15  # one_cycle's share of the steps for rising to lr
