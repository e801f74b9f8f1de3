# Muon for the hidden layers' weights and AdamW for the rest, with a warm-up and a cosine decay.
name: muon
lr: 1.0e-2
localizer_lr_scale: 1.0  # The localizer's learning rate, as a multiple of `lr`.
backbone_lr_scale: null  # The backbone's learning rate, as a multiple of `lr`. `null` means 1.
weight_decay: 0.05  # Biases and normalization layers get no weight decay.
momentum: 0.9
betas: [0.9, 0.99]
schedule: one_cycle  # The choices are `one_cycle`, `cosine`, `step` and `constant`.
warmup: 0.05  # With `one_cycle`, the learning rate rises to `lr` over this fraction of all steps.
