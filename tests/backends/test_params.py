"""Python and C++ agree on the structs and constants that pass between them."""

import ctypes
import re
import subprocess

from stn.backends import _params
from tests.support.paths import REPOSITORY

KERNELS = REPOSITORY / "kernels"
STRUCTS = [v for v in vars(_params).values() if isinstance(v, type) and hasattr(v, "_fields_")]


def facts():
    """C++ expressions that must be true."""
    for struct in STRUCTS:
        name = struct.__name__
        yield f"sizeof({name}) == {ctypes.sizeof(struct)}"
        for field, kind in struct._fields_:
            layout = getattr(struct, field)
            yield f"offsetof({name}, {field}) == {layout.offset}"
            yield f"sizeof({name}::{field}) == {layout.size}"
            while issubclass(kind, ctypes.Array):
                kind = kind._type_
            element = {ctypes.c_int64: "i64", ctypes.c_double: "double"}.get(kind, kind.__name__)
            yield f"std::is_same_v<std::remove_all_extents_t<decltype({name}::{field})>, {element}>"
    for member in (*_params.Padding, *_params.SourceKind, *_params.Formula):
        yield f"k{member.name.title()} == {member.value}"
    for dtype, code in _params.DTYPES.items():
        name = str(dtype).removeprefix("torch.").title().replace("Bf", "BF").replace("Ui", "UI")
        yield f"k{name} == {code}"
    yield f"kWidestStep == {_params.WIDEST_STEP} && kLevelNoise == {_params.LEVEL_NOISE}"
    yield f"kMaxRank == {_params.MAX_RANK}"


def test_layouts_agree():
    header = (KERNELS / "common/params.h").read_text()
    assert set(re.findall(r"^struct (\w+)", header, re.M)) == {s.__name__ for s in STRUCTS}
    program = '#include <cstddef>\n#include <type_traits>\n#include "common/params.h"\n'
    program += "using namespace stn;\n" + "".join(f"static_assert({fact});\n" for fact in facts())
    command = ["c++", "-std=c++17", "-fsyntax-only", f"-I{KERNELS}", "-xc++", "-"]
    result = subprocess.run(command, input=program, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr
