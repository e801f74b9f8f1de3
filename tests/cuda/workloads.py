"""Calls that together cover the main code paths of every CUDA kernel."""

import contextlib

import torch
import torch.nn.functional as F

import stn.functional as SF
from stn.functional._ops.fields import (
    advect_op,
    displace_op,
    edge_directions_op,
    force_op,
    least_jacobian_op,
)
from stn.functional._ops.index import ValidIndex

# The input shapes for the stream and determinism tests on a real GPU, which is fast enough for
# them.
GPU_SHAPES = ((4, 8, 90, 110), (4, 8, 190, 210))


def mild_affine(x):
    """Return a mild affine matrix for each image.

    The entries aren't round numbers, which would put points on discontinuities of the gradient.
    """
    batch, ndim = x.shape[0], x.dim() - 2
    entries = torch.arange(batch * ndim * (ndim + 1), device=x.device).view(batch, ndim, -1)
    theta = 0.87 * torch.eye(ndim, ndim + 1, device=x.device) + (entries * 12 % 29 - 14) / 63.7
    return theta.to(torch.promote_types(x.dtype, torch.float32))


def _grid_sample(f, x, theta, **options):
    return f.grid_sample(x, f.affine_grid(theta, x.shape, False), align_corners=False, **options)


def _warp(**options):
    return lambda f, x, theta: (
        SF.warp(x, theta, **options) if f is SF else _grid_sample(f, x, theta, **options)
    )


def _regions(f, x, theta):
    """No region reads the first image, and two read the second. The last reads the last image."""
    index = torch.arange(len(x), device=x.device).clamp(min=min(len(x) - 1, 1))
    size = [side // 2 + 1 for side in x.shape[2:]]
    if f is SF:
        return SF.warp(x, theta, size, index=ValidIndex(index))
    grid = f.affine_grid(theta, [len(theta), x.shape[1], *size], False)
    return f.grid_sample(x[index], grid, align_corners=False)


def _pool(name, *arguments):
    return lambda f, x, _: getattr(f, f"{name}{x.dim() - 2}d")(x, *arguments)


def _pad(*arguments):
    return lambda f, x, _: f.pad(x, (1, 2, 3, 1, 0, 2)[: 2 * x.dim() - 4], *arguments)


# Each function takes a module (SF or F), an image and a matrix.
CALLS = {
    "warp": _warp(),
    "warp_nearest": _warp(mode="nearest", padding_mode="border"),
    "warp_bicubic": _warp(mode="bicubic"),
    "grid_sample": lambda f, x, theta: _grid_sample(f, x, theta, padding_mode="reflection"),
    "regions": _regions,
    "max_pool": _pool("max_pool", 2),
    "max_pool_overlapping": _pool("max_pool", 3, 2, 1),
    "max_pool_global": _pool("adaptive_max_pool", 1),
    "avg_pool": _pool("avg_pool", 3, 1, 1),
    "avg_pool_global": _pool("adaptive_avg_pool", 1),
    "avg_pool_adaptive": _pool("adaptive_avg_pool", 7),
    "pad_constant": _pad("constant", 5),
    "pad_reflect": _pad("reflect"),
    "pad_even": lambda f, x, _: f.pad(x, (2,) * (2 * x.dim() - 4), "reflect"),
    "flip": lambda f, x, _: getattr(f, "flip", torch.flip)(x, [-1]),
}


def image(shape, dtype=torch.float32, channels_last=False, device="cpu", seed=0):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x


def with_gradients(name, x, theta=None, f=SF):
    """Return a call's output and gradients. It never synchronizes, so a graph can capture it."""
    inputs = [t.detach().requires_grad_() for t in (x, mild_affine(x) if theta is None else theta)]
    output = CALLS[name](f, *inputs)
    grads = torch.autograd.grad(output, inputs, output.detach(), allow_unused=True)
    return [output.detach(), *(grad for grad in grads if grad is not None)]


def calls_without_torch_equivalent(x):
    """Return the gradients of the calls that have no equivalent in torch."""
    x, theta = (t.detach().requires_grad_() for t in (x, mild_affine(x)))
    size = [side // 3 for side in x.shape[2:]]
    grid = SF.affine_grid(theta, [*x.shape[:2], *size])
    outputs = SF.warp(x, theta, size, antialias=True), SF.grid_sample(x, grid, antialias=True)
    return torch.autograd.grad(outputs, (x, theta), [output.detach() for output in outputs])


def filtered(x):
    """Return a blurred image, two measures of its similarity to `x`, and their gradient."""
    x = x.detach().requires_grad_()
    blurred = SF.gaussian_blur(x, 1.2)
    outputs = (
        blurred,
        SF.lncc(blurred, x, 5),
        SF.mutual_information(blurred, x, value_range=(-2, 2)),
    )
    grads = torch.autograd.grad(outputs, x, [output.detach() for output in outputs])
    return [*(output.detach() for output in outputs), *grads]


def registration_steps(x):
    """Run the operators of deformable registration on the first image's first channel."""
    image, ndim = x[:1, :1].float(), x.dim() - 2
    blur = [0.5] * ndim, [1.2] * ndim, [3] * ndim
    force = force_op(image, image, image, image, *blur, 1.0)
    field = advect_op(force, force, image.new_ones(()), *blur)
    matrix = torch.eye(ndim, ndim + 1, device=x.device)
    warped = displace_op(image, field, matrix, True)
    edges = edge_directions_op(image, image.abs(), blur[0])
    return [force, field, warped, least_jacobian_op(field), edges]


def assert_like_torch(name, x, results, theta=None):
    """Compare `with_gradients(name, x, theta)` with torch's float64 results, skipping any None.

    The error is measured as a norm, because rounding may send a coordinate that lies between two
    pixels to either of them.
    """
    # Contiguous, since torch 2.11's CUDA gradient of a padded average is wrong in channels_last.
    wide = x.double().contiguous()
    exact = with_gradients(name, wide, None if theta is None else theta.double(), F)
    bounds = [1e-4 + 2 * torch.finfo(x.dtype).eps] * 2 + [0.05]
    if "nearest" in name:
        bounds = [0.1] * 3
    for ours, theirs, bound in zip(results, exact, bounds[: len(exact)], strict=True):
        if ours is not None:
            assert ours.shape == theirs.shape
            assert (ours.to(theirs) - theirs).norm() <= bound * theirs.norm(), name


def same_bits(first, second):
    bits = [
        [t.flatten().contiguous().view(torch.uint8).cpu() for t in side] for side in (first, second)
    ]
    return all(torch.equal(a, b) for a, b in zip(*bits, strict=True))


@contextlib.contextmanager
def deterministic(enabled=True):
    torch.use_deterministic_algorithms(enabled)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def run_all(device):
    """Run every call in both layouts and both modes, and nothing else, for compute-sanitizer."""
    for channels_last, width in ((False, 41), (False, 40), (True, 41)):
        x = image((2, 8, 37, width), channels_last=channels_last, device=device)
        for name in CALLS:
            yield name, x, with_gradients(name, x)
        for name in ("warp", "grid_sample", "regions"):
            with deterministic():
                results = with_gradients(name, x)
            yield name, x, results


if __name__ == "__main__":
    for name, x, results in run_all("cuda"):
        assert_like_torch(name, x.cpu(), results)
    for shape in ((2, 3, 37, 41), (2, 2, 9, 12, 11)):
        inputs = [image(shape, device=device) for device in ("cuda", "cpu")]
        results = [
            (*calls_without_torch_equivalent(x), *filtered(x), *registration_steps(x))
            for x in inputs
        ]
        for ours, theirs in zip(*results, strict=True):
            assert (ours.cpu() - theirs).norm() <= 0.05 * theirs.norm()
