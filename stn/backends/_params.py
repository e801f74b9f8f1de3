"""Python versions of the structs and enums in ``kernels/common/params.h``.

That header documents every field.
"""

from __future__ import annotations

import re
from ctypes import Structure, c_double, c_int64
from enum import IntEnum
from hashlib import sha256
from typing import Any

import torch

from stn.backends import _folders

_HEADER = (_folders.sources() / "common/params.h").read_bytes()
# A hash of params.h. kernels/CMakeLists.txt compiles the same hash into each kernel library.
# Comparing the two hashes reveals a library that was built from another version of params.h.
INTERFACE_VERSION = int(sha256(_HEADER).hexdigest()[:7], 16)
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


def _fill_from_headers() -> None:
    """Set the `_fields_` of each struct class in this module by parsing the C++ headers.

    A field is an i64, a double, a struct that was declared earlier, or an array of one of these.
    """
    kinds: dict[str, Any] = {"i64": c_int64, "double": c_double}
    text = re.sub("//.*", "", _HEADER.decode())
    for name, body in re.findall(r"struct (\w+) \{(.*?)\};", text, re.DOTALL):
        fields = []
        for element, field, extents in re.findall(r"(\w+) (\w+)(\S*);", body):
            kind = kinds[element]
            for extent in reversed(re.findall(r"\w+", extents)):
                kind *= MAX_RANK if extent == "kMaxRank" else int(extent)
            fields.append((field, kind))
        kinds[name] = globals()[name]
        kinds[name]._fields_ = tuple(fields)


class SourceParams(Structure): ...


class SampleParams(Structure): ...


class Window(Structure): ...


class PoolParams(Structure): ...


class MapAxis(Structure): ...


class RemapParams(Structure): ...


class FormulaParams(Structure): ...


class MipParams(Structure): ...


class BlurParams(Structure): ...


class LnccParams(Structure): ...


class HistogramParams(Structure): ...


class FieldParams(Structure): ...


_fill_from_headers()
