"""What a CUDA graph demands of the code that it captures, and torch's graph itself."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

T = TypeVar("T")

_WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_NEW_DATA = torch.ops.aten.lift_fresh.default


class Audit(TorchDispatchMode):
    """Watches a step, and keeps in `fault` the first thing in it that a replay would get wrong."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.fault: str | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if self.fault is None:
            tensors = [t for t in tree_leaves((args, kwargs, result)) if isinstance(t, Tensor)]
            self.fault = self._judge(op, tensors)
        return result

    def _judge(self, op: Any, tensors: list[Tensor]) -> str | None:
        away = [t for t in tensors if t.device.type != self.device.type]
        if away and torch.Tag.nondeterministic_seeded in op.tags:
            return f"{op.name()} draws random numbers on the CPU"
        if len(away) == len(tensors):
            return None
        if op is torch.ops.aten.index.Tensor:  # of unknown size only under a mask
            waits = any(t.dtype == torch.bool for t in tensors[1:-1])
        else:
            waits = not _WAITS.isdisjoint(op.tags)
        if waits:
            return f"{op.name()} waits for the GPU"
        copies = "copy" in op.name()  # elsewhere, a single number is passed by value
        if op is _NEW_DATA or any(copies or t.dim() for t in away):
            return f"{op.name()} copies between the CPU and the GPU"
        return None


class CudaGraph:
    """One graph, and the stream that both its rehearsals and its capture run on."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._graph = torch.cuda.CUDAGraph()

    @staticmethod
    def serves(device: torch.device) -> bool:
        return device.type == "cuda"

    @contextmanager
    def aside(self) -> Iterator[None]:
        main = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(main)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            main.wait_stream(self._stream)

    def share_of_memory(self) -> float:
        """What this process holds after some steps, of all that it could have."""
        held = torch.cuda.memory_reserved(self._stream.device)
        return held / (held + torch.cuda.mem_get_info(self._stream.device)[0])

    @contextmanager
    def noting_waits(self) -> Iterator[list[str]]:
        """Finds the waits that `Audit` can't: some operators avoid theirs under a dispatch mode."""
        waits: list[str] = []
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield waits
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        found = (w for w in caught if "called a synchronizing" in str(w.message))
        waits += [f"{w.filename}, line {w.lineno}, waits for the GPU" for w in found]

    def capture(self, step: Callable[[], T]) -> T:
        # Other threads, such as a logger's, may go on using CUDA meanwhile.
        graph = torch.cuda.graph(
            self._graph, stream=self._stream, capture_error_mode="thread_local"
        )
        generator = torch.cuda.default_generators[self._stream.device.index]
        spare = generator.clone_state()
        try:
            with _without_collection(), self.aside(), graph:
                return step()
        except BaseException:
            # A failed capture leaves the generator's state capturing, and the next dropout raises.
            generator.graphsafe_set_state(spare)
            raise

    def replay(self) -> None:
        self._graph.replay()


@contextmanager
def _without_collection() -> Iterator[None]:
    """An earlier graph that the garbage collector freed during a capture would break it."""
    gc.collect()
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
