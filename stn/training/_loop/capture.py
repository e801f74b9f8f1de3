"""Checks whether a training step can be captured as a CUDA graph, and wraps `CUDAGraph`."""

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

_SYNC_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_NEW_DATA = torch.ops.aten.lift_fresh.default


class Audit(TorchDispatchMode):
    """A dispatch mode that looks for operators that a CUDA graph can't replay.

    The attribute `fault` describes the first such operator, or is None if there was none.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.fault: str | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if self.fault is None:
            tensors = [t for t in tree_leaves((args, kwargs, result)) if isinstance(t, Tensor)]
            self.fault = self._find_fault(op, tensors)
        return result

    def _find_fault(self, op: Any, tensors: list[Tensor]) -> str | None:
        off_device = [t for t in tensors if t.device.type != self.device.type]
        if off_device and torch.Tag.nondeterministic_seeded in op.tags:
            return f"{op.name()} draws random numbers on the CPU"
        if len(off_device) == len(tensors):
            return None
        # `tensor[index]` waits for the GPU only if the index is a boolean mask, because the size of
        # the result then depends on the values in the mask.
        if op is torch.ops.aten.index.Tensor:
            waits = any(t.dtype == torch.bool for t in tensors[1:-1])
        else:
            waits = not _SYNC_TAGS.isdisjoint(op.tags)
        if waits:
            return f"{op.name()} waits for the GPU"
        # A 0-dimensional CPU tensor is normally passed to the kernel by value, without a memory
        # transfer. Only a copy operator transfers it.
        copies = "copy" in op.name()
        if op is _NEW_DATA or any(copies or t.dim() for t in off_device):
            return f"{op.name()} copies between the CPU and the GPU"
        return None


class CudaGraph:
    """A CUDA graph, with the stream on which its warm-up steps and its capture run."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._graph = torch.cuda.CUDAGraph()

    @staticmethod
    def supports(device: torch.device) -> bool:
        return device.type == "cuda"

    @contextmanager
    def on_side_stream(self) -> Iterator[None]:
        main = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(main)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            main.wait_stream(self._stream)

    def memory_fraction(self) -> float:
        """Return the fraction of the usable GPU memory that PyTorch has reserved in this process.

        The usable memory is this reserved memory plus the memory that is free on the GPU.
        """
        held = torch.cuda.memory_reserved(self._stream.device)
        return held / (held + torch.cuda.mem_get_info(self._stream.device)[0])

    @contextmanager
    def recording_syncs(self) -> Iterator[list[str]]:
        """Record which lines of code wait for the GPU while the `with` block runs.

        The yielded list is filled when the `with` block ends, with one message for each wait.

        The class `Audit` also looks for such waits, but can miss some. It is a `TorchDispatchMode`,
        and some operators that normally wait for the GPU don't wait while such a mode is active.
        """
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
        # Use the "thread_local" error mode, so that other threads, such as a logger's thread, may
        # use CUDA during the capture.
        graph = torch.cuda.graph(
            self._graph, stream=self._stream, capture_error_mode="thread_local"
        )
        generator = torch.cuda.default_generators[self._stream.device.index]
        saved_state = generator.clone_state()
        try:
            with _without_garbage_collection(), self.on_side_stream(), graph:
                return step()
        except BaseException:
            # A failed capture leaves the random generator in capture mode, which would make the
            # next dropout call raise an error. Restore the saved state.
            generator.graphsafe_set_state(saved_state)
            raise

    def replay(self) -> None:
        self._graph.replay()


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pause garbage collection, because freeing an older CUDA graph would break a capture."""
    gc.collect()
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
