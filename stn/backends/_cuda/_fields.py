"""Plans the four operators of deformable registration (see ``kernels/cuda/voxel.h``)."""

from __future__ import annotations

import ctypes
import math

import torch

from stn.backends._cuda._filtering import blur_of
from stn.backends._cuda._launch import THREADS, Divisor, Run, Target, ceil_div
from stn.backends._params import DTYPES, BlurParams, FieldParams, Padding


class VoxelLayout(ctypes.Structure):
    _fields_ = (("voxels", ctypes.c_int64), ("size", Divisor * 3))


def _per_voxel(name: str, p: FieldParams, target: Target) -> Run:
    """Return a function that launches the kernel `name` with one thread for each voxel."""
    voxels = math.prod(p.size)
    layout = VoxelLayout(voxels, tuple(map(Divisor, p.size)))
    types = {"I": target.index_type(p.ndim * voxels), "R": "float", "D": p.ndim}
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
