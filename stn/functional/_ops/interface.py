"""A protocol with the members of `Operator` that some other modules of this package need.

The modules that need them are `derivatives`, `first_use` and `stand_ins`. They cannot import
`Operator` itself, because the module that defines it imports them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, Protocol

from torch import Tensor

from stn.backends._base import Backend
from stn.backends._cuda._backend import Launches
from stn.backends._program import Program


class OperatorLike(Protocol):
    """See `Operator` for the meaning of each member."""

    name: ClassVar[str]
    schema: ClassVar[str]
    count: int

    def reference(self, *args: Any) -> Any: ...

    def untracked(self, *args: Any) -> Any: ...

    def keep(self, outputs: Any, *args: Any) -> tuple[Sequence[Tensor], Any]: ...

    def backward(
        self, grad: Tensor, needed: Sequence[bool], kept: Sequence[Tensor], saved_options: Any
    ) -> Sequence[Tensor | None]: ...

    def tangent(self, tangents: Sequence[Any], extras: Sequence[Tensor], *args: Any) -> Tensor: ...

    def vmap_rule(self, info: Any, dims: Sequence[int | None], *args: Any) -> Any: ...

    def empty_outputs(self, args: Sequence[Any]) -> list[Tensor]: ...

    def program(
        self, args: Sequence[Any], outputs: Sequence[Tensor], backend: Backend
    ) -> tuple[Program, Launches | None]: ...
