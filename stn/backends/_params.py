"""The structs and enums of ``kernels/common/params.h``, which documents every field."""

from __future__ import annotations

from ctypes import Structure, c_double, c_int64
from enum import IntEnum

import torch

INTERFACE_VERSION = 6
MAX_RANK = 32
WIDEST_STEP = 1e12
LEVEL_NOISE = 1e-3

DTYPES = {
    torch.float32: 0,
    torch.float64: 1,
    torch.float16: 2,
    torch.bfloat16: 3,
    torch.uint8: 4,
    torch.int8: 5,
    torch.int16: 6,
    torch.int32: 7,
    torch.int64: 8,
}


class Padding(IntEnum):
    CONSTANT = 0
    REPLICATE = 1
    REFLECT = 2
    SYMMETRIC = 3
    CIRCULAR = 4


class SourceKind(IntEnum):
    GRID = 0
    OFFSETS = 1
    AFFINE = 2
    PROJECTIVE = 3


class Formula(IntEnum):
    ATTENTION = 0
    RIGID = 1
    SIMILARITY = 2
    PLACEMENT = 3
    COMPOSE = 4
    PENALTY = 5
    DRIFT = 6
    FOOTPRINT = 7


class SourceParams(Structure):
    _fields_ = (
        ("ndim", c_int64),
        ("kind", c_int64),
        ("dtype", c_int64),
        ("batch", c_int64),
        ("stride", c_int64 * 3),
        ("size", c_int64 * 3),
        ("use_double", c_int64),
        ("planar_grad", c_int64),
        ("scale", c_double * 3),
        ("shift", c_double * 3),
        ("unit", c_double * 3),
        ("factor", c_double * 4 * 4),
    )


class SampleParams(Structure):
    _fields_ = (
        ("source", SourceParams),
        ("dtype", c_int64),
        ("batch", c_int64),
        ("channels", c_int64),
        ("image_batch", c_int64),
        ("image_size", c_int64 * 3),
        ("image_batch_stride", c_int64),
        ("image_channel_stride", c_int64),
        ("image_stride", c_int64 * 3),
        ("out_batch_stride", c_int64),
        ("out_channel_stride", c_int64),
        ("out_point_stride", c_int64),
        ("taps", c_int64),
        ("padding", c_int64 * 3),
        ("fill", c_double),
        ("undefined", c_double),
        ("integer_fill", c_int64),
    )


class Window(Structure):
    _fields_ = tuple(
        (name, c_int64) for name in ("in", "out", "kernel", "stride", "padding", "dilation")
    )


class PoolParams(Structure):
    _fields_ = (
        ("dtype", c_int64),
        ("planes", c_int64),
        ("channels", c_int64),
        ("axis", Window * 3),
        ("index_bytes", c_int64),
        ("count_padding", c_int64),
        ("divisor", c_int64),
    )


class MapAxis(Structure):
    _fields_ = tuple((name, c_int64) for name in ("in", "out", "before", "stride"))


class RemapParams(Structure):
    _fields_ = (
        ("dtype", c_int64),
        ("element_bytes", c_int64),
        ("padding", c_int64),
        ("offset", c_int64),
        ("rank", c_int64),
        ("axis", MapAxis * MAX_RANK),
        ("value", c_int64 * 2),
    )


class FormulaParams(Structure):
    _fields_ = (
        *((name, c_int64) for name in ("formula", "ndim", "dtype", "batch")),
        ("count", c_int64 * 2),
        ("batch_stride", c_int64 * 2),
        ("outputs", c_int64),
        ("constants", c_double * 9),
    )


class MipParams(Structure):
    _fields_ = (
        *((name, c_int64) for name in ("ndim", "dtype", "batch", "channels", "image_batch")),
        *((name, c_int64) for name in ("grid_batch", "per_point", "offsets")),
        *((name, c_int64) for name in ("levels", "mipmap_length")),
        *((name, c_int64 * 3) for name in ("size", "image_size", "padding")),
        ("scale", c_double * 3),
        ("shift", c_double * 3),
        ("fill", c_double),
    )


class BlurParams(Structure):
    _fields_ = (
        ("dtype", c_int64),
        ("planes", c_int64),
        ("size", c_int64 * 3),
        ("padding", c_int64),
        ("radius", c_int64 * 3),
        ("sigma", c_double * 3),
    )


class LnccParams(Structure):
    _fields_ = (
        ("dtype", c_int64),
        ("planes", c_int64),
        ("size", c_int64 * 3),
        ("radius", c_int64 * 3),
        ("use_double", c_int64),
        ("eps", c_double),
    )


class HistogramParams(Structure):
    _fields_ = (
        *((name, c_int64) for name in ("dtype", "batch", "points", "bins")),
        ("stride", c_int64 * 2 * 3),
    )


class FieldParams(Structure):
    """Of ``kernels/cpu/fields.h``."""

    _fields_ = (
        ("ndim", c_int64),
        ("size", c_int64 * 3),
        ("image_size", c_int64 * 3),
        ("zeros", c_int64),
        ("radius", c_int64 * 3),
        ("sigma", c_double * 3),
        ("gain", c_double * 3),
        ("difference", c_double),
    )
