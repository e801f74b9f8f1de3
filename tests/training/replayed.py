"""A CPU stand-in for a CUDA graph. Like a real graph, it replays operators but no Python code."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class ReplayedGraph(TorchDispatchMode):
    replays = 0

    def __init__(self, device):
        super().__init__()
        self.calls, self.before = [], []

    @staticmethod
    def supports(device):
        return True

    def on_side_stream(self):
        return contextlib.nullcontext()

    def memory_fraction(self):
        return 0.01

    def recording_syncs(self):
        return contextlib.nullcontext([])

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        # Store aliases, which keep the original memory even if a tensor's `data` is replaced later.
        fixed = torch.utils._pytree.tree_map_only(torch.Tensor, torch.detach, (args, kwargs))
        self.before += [(t, t.clone()) for t in tensors(fixed) if t.layout == torch.strided]
        result = op(*args, **kwargs)
        if op.namespace != "profiler":
            self.calls.append((op, *fixed, [t.detach() for t in tensors(result)]))
        return result

    def capture(self, step):
        with self:
            outcome = step()
        for tensor, value in reversed(self.before):  # undo the step, as a real capture runs nothing
            if 0 not in tensor.stride():
                tensor.data.copy_(value)
        return outcome

    def replay(self):
        ReplayedGraph.replays += 1
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for op, args, kwargs, results in self.calls:
                for old, new in zip(results, tensors(op(*args, **kwargs)), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)
