"""The parts of the training loop: the LightningModule, data loaders, optimizers and callbacks."""
