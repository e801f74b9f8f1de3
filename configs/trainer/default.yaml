# Arguments of Lightning's Trainer. Those that are not listed here can be set too.
max_epochs: auto  # 12, unless the data suggests another length
check_val_every_n_epoch: auto  # likewise 1
max_steps: -1
accelerator: auto
devices: 1
num_nodes: 1
strategy: auto
precision: 32-true  # or bf16-mixed, 16-mixed, auto
log_every_n_steps: 50
enable_progress_bar: true
