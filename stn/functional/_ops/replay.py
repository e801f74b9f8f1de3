"""A decorator that lets the C++ extension run a function's kernels without its Python code."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch.compiler import is_dynamo_compiling

from stn.backends import _calls

Function = TypeVar("Function", bound=Callable[..., Any])


def replayed(function: Function) -> Function:
    """Let the C++ extension record a function's operator calls and replay them on later calls.

    A replay runs the recorded operators without running the function's Python code. A call is
    replayed if its tensor layouts (such as shape, strides and dtype) and its other arguments match
    those of an earlier call.

    The function's choice of operators must therefore depend only on the tensors' layouts, the other
    arguments, and whether autocast is enabled. The function must not modify a tensor in place. If
    the function creates a tensor in any way other than with an stn operator, it is never replayed,
    and its Python code runs on every call.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (extension := _calls.extension) is None:
            return function(*args, **kwargs)
        return extension.call_function(function, args, kwargs)

    # Dynamo limits the number of recompilations per code object, so give each wrapper its own code
    # object.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return cast(Function, functools.wraps(function)(call))
