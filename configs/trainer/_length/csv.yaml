max_epochs: auto
check_val_every_n_epoch: auto
