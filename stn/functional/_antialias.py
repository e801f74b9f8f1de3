"""Anti-aliased sampling from a mipmap.

Level k of the mipmap is the image after its size has been halved k times. To find the footprint of
an output point, compare its sampling position with those of the adjacent output points. The
footprint is the largest of these distances, in input pixels. Each point interpolates between the
two levels whose numbers are nearest to log2(footprint). Level 0 is read by ordinary sampling, so
wherever the image is not shrunk, the output is bit-identical to that without anti-aliasing.
"""

from __future__ import annotations

import torch
from torch import Tensor

from stn._base.sizes import are_constant
from stn.backends._specs import Sampling
from stn.backends.reference.coordinates import FAR, HORIZON
from stn.functional._arguments import refuse
from stn.functional._ops.affine_grid import affine_grid_op
from stn.functional._ops.formula import evaluate
from stn.functional._ops.layout import as_channels_last, is_channels_last
from stn.functional._ops.mipmap import footprint_op, mip_blend_op, mipmap_op
from stn.functional._ops.regions import sample_regions_op
from stn.functional._ops.sample import sample_op


def sample_antialiased(
    input: Tensor, source: Tensor, spec: Sampling, index: Tensor | None = None
) -> Tensor:
    op, indices = (sample_op, ()) if index is None else (sample_regions_op, (index,))
    op.check_call(input, source, *indices, *spec)
    if spec.mode != "bilinear":
        refuse("mode", "be 'bilinear' with antialias=True", repr(spec.mode))
    if torch.compiler.is_compiling() and not are_constant(*input.shape[2:]):
        refuse("input", "have a fixed size to be exported with antialias=True", input.shape)
    dtype = torch.float64 if source.dtype == torch.float64 else torch.float32
    image, source = (t if t.dtype == dtype else t.to(dtype) for t in (input, source))
    output, size = op(image, source, *indices, *spec), list(image.shape[2:])

    if output.numel() > 0 and any(n > 1 for n in size):
        on_grid = spec._replace(kind="normalized") if spec.kind == "matrix" else spec
        grid = _grid_of(source, spec) if spec.kind == "matrix" else source
        if spec.kind == "matrix" and source.shape[1] == len(size):
            footprints = evaluate("footprint", len(size), source, None, _factors(spec, size))
        else:
            footprints = footprint_op(grid, size, *on_grid)
        levels = mipmap_op(image) if index is None else mipmap_op(image).index_select(0, index)
        output = mip_blend_op(output, levels, grid, footprints, size, *on_grid)
        if is_channels_last(input):
            output = as_channels_last(output)
    if not input.is_floating_point():
        output = output.round().clamp(0, 255)
    return output if output.dtype == input.dtype else output.to(input.dtype)


def _factors(spec: Sampling, size: list[int]) -> list[float]:
    """Return a factor for each entry in the linear part of the affine matrix theta, row by row.

    Multiplying an entry by its factor converts it from normalized units to input pixels per output
    pixel. If `align_corners` is true and an output axis has size 1, the spacing between the points
    on that axis is undefined. The factors for that axis are then 0.
    """
    steps = [not (spec.align_corners and n == 1) for n in reversed(spec.size)]
    rows = spec.factors(size)[: len(size)]
    return [f if step else 0.0 for row in rows for f, step in zip(row, steps, strict=False)]


def _grid_of(theta: Tensor, spec: Sampling) -> Tensor:
    ndim = len(spec.size)
    if theta.shape[1] == ndim:
        return affine_grid_op(theta, spec.size, spec.align_corners)
    rows, last = theta.split(ndim, 1)
    numerator, denominator = (
        affine_grid_op(m, spec.size, spec.align_corners) for m in (rows, last.expand_as(rows))
    )
    horizon = denominator.abs() < HORIZON
    return torch.where(
        horizon, numerator.detach() * FAR, numerator / denominator.masked_fill(horizon, 1)
    )
