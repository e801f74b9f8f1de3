"""Running a local operator on a large image one slab at a time, to limit a GPU's memory use.

A slab is a range along the image's first axis. On a GPU, the filters store whole images between
their passes, which takes up to ten times the memory of the image. The CPU kernels store none, so
they always get the whole image.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

_SLAB_VOXELS = 2**21


def needs_slabs(image: Tensor) -> bool:
    """Return whether `image` is on a GPU, and large enough that slabs save much memory."""
    return not image.is_cpu and image[0, 0].numel() > 8 * _SLAB_VOXELS


def in_slabs(
    compute: Callable[..., Tensor], images: Sequence[Tensor], reach: int, out: Tensor | None = None
) -> Tensor:
    """Return `compute(*images)`, for `images` of shape (1, channels, *size).

    Args:
        compute: A function that returns an image of the same size.
        images: Its arguments.
        reach: The largest distance along the first axis, in voxels, at which an input voxel can
            affect an output voxel.
        out: A tensor that may be overwritten with the result. It may be one of `images`, if each of
            its voxels affects only the output voxel at the same position.
    """
    first = images[0]
    if not needs_slabs(first):
        return compute(*images)
    depth, thickness = first.shape[2], max(_SLAB_VOXELS // first[0, 0, 0].numel(), reach, 1)
    for start in range(0, depth, thickness):
        low, stop = max(start - reach, 0), min(start + thickness, depth)
        slab = compute(*(image[:, :, low : stop + reach].contiguous() for image in images))
        if out is None:
            out = slab.new_empty(*slab.shape[:2], *first.shape[2:])
        out[:, :, start:stop] = slab[:, :, start - low : stop - low]
        del slab  # Free its memory before the next slab is computed.
    assert out is not None
    return out
