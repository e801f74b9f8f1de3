"""The registered operators, ``torch.ops.stn.*``: one class for each kernel."""
