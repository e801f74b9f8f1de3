"""Sampling as a dense sum over a padded image, in float64. It shares nothing with the kernels."""

import numpy as np
import torch
import torch.nn.functional as F


def _kernel(distance, mode):
    d = distance.abs()
    if mode == "nearest":
        return (d < 0.5) + 0 * d
    if mode == "bilinear":
        return (1 - d).clamp(min=0)
    near = 1.25 * d**3 - 2.25 * d**2 + 1
    far = -0.75 * d**3 + 3.75 * d**2 - 6 * d + 3
    return torch.where(d < 1, near, torch.where(d < 2, far, 0))


def _weights(x, size, mode, padding, align_corners):
    """Return each point's weight for every pixel along one axis, of shape (N, points, size)."""
    places = x.detach().floor().unsqueeze(-1) + torch.arange(-2, 4)
    margin = int(places.abs().max()) + 1
    if padding == "zeros":
        pixel = np.pad(np.arange(size), margin, constant_values=size)
    else:
        mirror = "reflect" if align_corners else "symmetric"
        rule = {"border": "edge", "circular": "wrap", "reflection": mirror}[padding]
        pixel = np.pad(np.arange(size), margin, rule)
    index = torch.from_numpy(pixel)[places.long() + margin]
    weights = _kernel(x.unsqueeze(-1) - places, mode)
    return x.new_zeros(*x.shape, size + 1).scatter_add(2, index, weights)[..., :size]


def to_pixels(grid, image_size, align_corners, coords="normalized"):
    sizes = grid.new_tensor(list(image_size)[::-1])
    if coords == "normalized":
        return (grid + 1) / 2 * (sizes - 1) if align_corners else ((grid + 1) * sizes - 1) / 2
    if coords == "normalized_offset":
        grid = grid * (sizes - 1 if align_corners else sizes) / 2
    if coords.endswith("offset"):
        own = torch.meshgrid(*[torch.arange(n) for n in grid.shape[1:-1]], indexing="ij")
        return grid + torch.stack(own[::-1], -1)
    return grid


def matrix_grid(theta, size, align_corners):
    ndim = len(size)
    identity = torch.eye(ndim, ndim + 1, dtype=torch.float64)[None]
    base = F.pad(F.affine_grid(identity, [1, 1, *size], align_corners)[0], (0, 1), value=1.0)
    grid = torch.einsum("nij,...j->n...i", theta, base)
    return grid if theta.shape[1] == ndim else grid[..., :ndim] / grid[..., ndim:]


def sample(image, pixels, mode, padding_modes, align_corners, fill=0.0):
    """Sample the image exactly, except for ties in nearest mode and gradients at a kink."""
    batch = max(len(image), len(pixels))
    points = pixels.flatten(1, -2).expand(batch, -1, -1)
    weights = [
        _weights(points[..., a], image.shape[-1 - a], mode, padding, align_corners)
        for a, padding in enumerate(padding_modes)
    ]
    total = torch.einsum(
        "nc...x,npx->npc...", (image - fill).expand(batch, *image.shape[1:]), weights[0]
    )
    for weight in weights[1:]:
        total = torch.einsum("npc...x,npx->npc...", total, weight)
    return total.transpose(1, 2).unflatten(2, pixels.shape[1:-1]) + fill


def clear_of_kinks(pixels):
    """Return an (N, 1, *size) mask of the points where rounding can't change the pixels read."""
    doubled = 2 * pixels.detach()
    return ((doubled - doubled.round()).abs() > 2e-3).all(-1).unsqueeze(1)
