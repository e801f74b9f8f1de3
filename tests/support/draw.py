"""Random tensors in awkward layouts, and comparing results with a float64 oracle's."""

import random

import torch

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
LAYOUTS = ("contiguous", "contiguous", "channels_last", "channels_last", "permuted", "sliced")


class Draw(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.generator = torch.Generator().manual_seed(self.getrandbits(32))

    def flag(self, chance=0.5):
        return self.random() < chance

    def sizes(self, ndim, most):
        """Draw small sizes, sometimes with a long axis that crosses vector and tile boundaries."""
        sizes = [self.randint(1, most) for _ in range(ndim)]
        if self.flag(0.4):
            sizes[self.choice([-1, -1, 0])] = self.choice([16, 17, 31, 32, 33, 65, 130, 200])
        return sizes

    def channels(self):
        return self.choice([1, 1, 2, 3, 4, 5, 16, 19, 70])

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator, dtype=torch.float64)

    def values(self, shape, dtype):
        if dtype.is_floating_point:
            return self.normal(*shape).to(dtype)
        if dtype == torch.bool:
            return self.normal(*shape) > 0
        if dtype.is_complex:
            return torch.complex(self.normal(*shape), self.normal(*shape)).to(dtype)
        return torch.randint(-(2**62), 2**62, tuple(shape), generator=self.generator).to(dtype)

    def laid_out(self, tensor, device, layout=None):
        """Return the same values on the device, with different strides."""
        layout = layout or self.choice(LAYOUTS)
        order = list(range(tensor.dim()))
        if layout == "channels_last" and tensor.dim() > 2:
            order = [0, *order[2:], 1]
        elif layout == "permuted":
            self.shuffle(order)
        shape = [tensor.shape[dim] for dim in order]
        window = [slice(None)] * len(shape)
        if layout == "sliced":
            for dim in self.sample(order, min(2, len(order))):
                step = self.choice([1, 2])
                window[dim] = slice(1, 1 + shape[dim] * step, step)
                shape[dim] = shape[dim] * step + 2
        store = tensor.new_zeros(shape, device=device)[tuple(window)]
        return store.permute([order.index(dim) for dim in range(tensor.dim())]).copy_(tensor)


def assert_near(ours, exact, *, noise=2e-5):
    """Check `ours` against the float64 `exact`, allowing one rounding and float32's errors."""
    assert ours.shape == exact.shape
    exact = exact.detach()
    finite = exact[exact.isfinite()].abs()
    scale = max(finite.max().item() if finite.numel() else 0, 1)
    torch.testing.assert_close(
        ours.detach().cpu().double(),
        exact,
        rtol=torch.finfo(ours.dtype).eps,
        atol=scale * (1e-11 if ours.dtype == torch.float64 else noise),
        equal_nan=True,
    )


def assert_same_gradients(draw, ours, inputs, exact, exact_inputs, *, mask=1, noise=2e-5):
    grad = (draw.normal(*exact.shape) * mask).to(ours.dtype)
    found = torch.autograd.grad(ours, inputs, draw.laid_out(grad, ours.device))
    wanted = torch.autograd.grad(exact, exact_inputs, grad.double(), materialize_grads=True)
    for a, b, tensor in zip(found, wanted, inputs, strict=True):
        assert a.dtype == tensor.dtype
        assert_near(a, b, noise=noise)
