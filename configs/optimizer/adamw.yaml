# AdamW with a warm-up and a cosine decay.
name: adamw
lr: 5.0e-3
localizer_lr_scale: 1.0  # The localizer's learning rate, as a multiple of `lr`.
backbone_lr_scale: null  # The backbone's learning rate, as a multiple of `lr`. `null` means 1.
weight_decay: 0.05  # Biases and normalization layers get no weight decay.
betas: [0.9, 0.99]
schedule: one_cycle  # The choices are `one_cycle`, `cosine`, `step` and `constant`.
warmup: 0.15  # With `one_cycle`, the learning rate rises to `lr` over this fraction of all steps.
