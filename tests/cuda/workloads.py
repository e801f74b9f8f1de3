"""Calls that between them reach every CUDA kernel, by each of its main paths."""

import torch

import stn.functional as SF


def _turn(x):
    """One mild, slightly different matrix per image."""
    batch, ndim = x.shape[0], x.dim() - 2
    wobble = torch.arange(batch * ndim * (ndim + 1), device=x.device).view(batch, ndim, -1).sin()
    theta = 0.9 * torch.eye(ndim, ndim + 1, device=x.device) + 0.2 * wobble
    return theta.to(torch.promote_types(x.dtype, torch.float32)).requires_grad_()


def _warp(**options):
    return lambda x: (SF.warp(x, theta := _turn(x), **options), theta)


def _grid_sample(x):
    theta = _turn(x)
    return SF.grid_sample(x, SF.affine_grid(theta, x.shape), padding_mode="reflection"), theta


def _pool(name, *arguments):
    return lambda x: (getattr(SF, f"{name}{x.dim() - 2}d")(x, *arguments),)


CALLS = {
    "warp": _warp(),
    "warp_nearest": _warp(mode="nearest", padding_mode="border"),
    "warp_bicubic": _warp(mode="bicubic"),
    "grid_sample": _grid_sample,
    "max_pool": _pool("max_pool", 2),
    "max_pool_overlapping": _pool("max_pool", 3, 2, 1),
    "max_pool_global": _pool("adaptive_max_pool", 1),
    "avg_pool": _pool("avg_pool", 3, 1, 1),
    "avg_pool_adaptive": _pool("adaptive_avg_pool", 7),
    "pad_constant": lambda x: (SF.pad(x, (1, 2, 3, 4), value=5),),
    "pad_reflect": lambda x: (SF.pad(x, (1, 2, 3, 4), "reflect"),),
    "flip": lambda x: (SF.flip(x, [-1]),),
}


def image(shape, dtype=torch.float32, channels_last=False, device="cpu"):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x


def with_gradients(name, x):
    """The output and every gradient. Nothing waits for the GPU, so a graph can capture this."""
    x = x.detach().requires_grad_()
    output, *others = CALLS[name](x)
    return [output.detach(), *torch.autograd.grad(output, [x, *others], output.detach())]
