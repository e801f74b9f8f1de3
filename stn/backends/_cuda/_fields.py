"""Prepares the kernel launches for deformable registration (see ``kernels/cuda/voxel.h``)."""

from __future__ import annotations

import ctypes
import math

import torch

from stn.backends._cuda._filtering import blur_of
from stn.backends._cuda._launch import THREADS, Divisor, Run, Target, ceil_div
from stn.backends._cuda._sampling import sum_parts
from stn.backends._params import DTYPES, BlurParams, FieldParams, Padding
from stn.backends._program import Buffer


class VoxelLayout(ctypes.Structure):
    _fields_ = (("voxels", ctypes.c_int64), ("size", Divisor * 3))


def _per_voxel(name: str, p: FieldParams, target: Target, channels: int | None = None) -> Run:
    """Return a function that launches the kernel `name` with one thread for each voxel.

    `channels` is the number of channels in the kernel's largest tensor. By default, that tensor is
    a displacement field.
    """
    voxels = math.prod(p.size)
    layout = VoxelLayout(voxels, tuple(map(Divisor, p.size)))
    types = {"I": target.index_type((channels or p.ndim) * voxels), "R": "float", "D": p.ndim}
    return target.kernel(name, types, {}, ceil_div(voxels, THREADS), THREADS, p, layout)


def _blurred(name: str, p: FieldParams, target: Target) -> Run:
    """Return a function that launches the kernel `name`, and then blurs the resulting field."""
    blur = BlurParams(
        dtype=DTYPES[torch.float32],
        planes=p.ndim,
        size=p.size,
        padding=Padding.SYMMETRIC,
        radius=p.radius,
        sigma=p.sigma,
    )
    return blur_of(_per_voxel(name, p, target), blur, target)


def displace(p: FieldParams, target: Target) -> Run:
    return _per_voxel("displace", p, target)


def force(p: FieldParams, target: Target) -> Run:
    return _blurred("force", p, target)


def advect(p: FieldParams, target: Target) -> Run:
    return _blurred("advect", p, target)


def least_jacobian(p: FieldParams, target: Target) -> Run:
    return _per_voxel("least_jacobian", p, target)


def edge_directions(p: FieldParams, target: Target) -> Run:
    blocks, channels = ceil_div(math.prod(p.size), THREADS), 2 if p.ndim == 2 else 5
    partial_sums = _per_voxel("edge_energy", p, target, channels)
    add = sum_parts(target, 1, blocks, 2, DTYPES[torch.float32])
    encode = _per_voxel("edge_directions", p, target, channels)

    def run(image: Buffer, weights: Buffer, directions: Buffer) -> None:
        parts = target.program.new((2 * blocks,), (1,), torch.float64)
        sums = target.program.new((2,), (1,), torch.float32)
        partial_sums(image, weights, parts)
        add(parts, sums)
        encode(image, weights, sums, directions)

    return run
