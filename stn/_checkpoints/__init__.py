"""The checkpoint format, and loading models from it. This needs neither Lightning nor Hydra."""
