"""What `set_float32_matmul_precision("high")` does on a GPU, imitated on the CPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only


class Tf32(TorchDispatchMode):
    """Rounds the float32 factors of matrix products to 11 bits, as a GPU is then free to."""

    def __enter__(self):
        torch.set_float32_matmul_precision("high")
        return super().__enter__()

    def __exit__(self, *details):
        torch.set_float32_matmul_precision("highest")
        return super().__exit__(*details)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in ("mm", "bmm", "addmm", "baddbmm", "mv", "convolution"):
            args = tree_map_only(torch.Tensor, self.rounded, args)
        return op(*args, **(kwargs or {}))

    @staticmethod
    def rounded(x):
        if x.dtype != torch.float32:
            return x
        return ((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
