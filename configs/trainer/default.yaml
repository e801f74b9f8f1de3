# Arguments of Lightning's Trainer. You can also set arguments that are not listed here.
max_epochs: auto  # `auto` means 12, unless `stn train` chooses another number for your data.
check_val_every_n_epoch: auto  # `auto` means 1, unless `stn train` chooses another interval.
max_steps: -1
accelerator: auto  # On a Mac, `auto` means the CPU, unless the model has a pretrained backbone.
devices: 1
num_nodes: 1
strategy: auto
precision: 32-true  # Or `bf16-mixed`, `16-mixed`, or `auto` (`bf16-mixed` where supported).
log_every_n_steps: 50
enable_progress_bar: true
