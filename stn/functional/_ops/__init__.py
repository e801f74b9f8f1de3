"""The operators that are registered as ``torch.ops.stn.*``, with one class per kernel."""
