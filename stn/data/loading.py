"""Loading batches of given sample indices, either from memory or through worker processes."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from stn._base.errors import InputError
from stn.data.batches import BatchPlan
from stn.data.collection import SampleCollection
from stn.data.samples import Samples

ReadTargets = Callable[[Samples], Tensor]
_Read = tuple[Tensor, Tensor | None] | InputError


class Batch(NamedTuple):
    """A loaded batch, before any augmentation or distortion."""

    # The shape is (samples * k, C, *spatial). Usually k is 1. It is larger if a distortion will
    # later combine k images into one sample.
    images: Tensor
    labels: Tensor
    indices: Tensor  # For each sample, the dataset index of its first image.
    seed: int


class _BatchDataset(Dataset[_Read]):
    def __init__(self, collection: SampleCollection, read_targets: ReadTargets) -> None:
        self.collection, self.read_targets = collection, read_targets

    def __getitem__(self, indices: Any) -> _Read:
        if not len(indices):
            return torch.empty(0), None
        try:
            images, samples = self.collection.read(indices)
            return images, None if samples is None else self.read_targets(samples)
        except InputError as error:
            # Return the error instead of raising it. If it were raised, DataLoader would add a
            # traceback to its message.
            return error
        except OSError as error:
            return InputError(str(error))


class BatchLoader:
    """Loads the batches of one split.

    Worker processes are started when they are first needed, and run until `close` is called.
    """

    def __init__(
        self,
        collection: SampleCollection,
        targets: Tensor,
        read_targets: ReadTargets,
        workers: int = 0,
    ) -> None:
        self._source, self._targets = _BatchDataset(collection, read_targets), targets
        self._workers = workers if collection.images is None else 0
        self._wanted: list[Any] = []
        self._loader: DataLoader[_Read] | None = None

    def batches(self, plans: Sequence[BatchPlan]) -> Iterator[Batch]:
        """Yield one batch for each entry of `plans`. An entry lists the images of its batch."""
        wanted = [plan.indices.numpy().ravel() for plan in plans]
        reads: Iterable[_Read] = map(self._source.__getitem__, wanted)
        if self._workers and len(plans) > 1:
            reads = self._through_workers(wanted)
        for plan, indices, read in zip(plans, wanted, reads, strict=True):
            if isinstance(read, InputError):
                raise read
            images, targets = read
            if targets is None:
                targets = torch.from_numpy(self._targets.numpy().take(indices, 0))
            yield Batch(images, targets, plan.indices[:, 0], plan.seed)

    def close(self) -> None:
        """Release the DataLoader, which stops its worker processes."""
        self._loader = None

    def _through_workers(self, wanted: list[Any]) -> Iterator[_Read]:
        self._wanted[:] = wanted
        if self._loader is None:
            self._loader = DataLoader(
                self._source,
                batch_size=None,
                sampler=self._wanted,
                num_workers=self._workers,
                worker_init_fn=_ignore_stop_signals,
                persistent_workers=True,
            )
        with _signals_blocked():
            return iter(self._loader)


def _stopping_signals() -> set[int]:
    return (
        {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1} if hasattr(signal, "sigwaitinfo") else set()
    )


@contextlib.contextmanager
def _signals_blocked() -> Iterator[None]:
    """Block the signals that stop training, such as SIGINT and SIGTERM, inside a `with` block.

    Worker processes that start inside the block inherit the signal mask, so these signals cannot
    kill them during startup.
    """
    numbers = _stopping_signals()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers) if numbers else None
    try:
        yield
    finally:
        if before is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _ignore_stop_signals(_worker: int) -> None:
    """Make a worker ignore stop signals, except those that its parent process sends.

    Ctrl-C, SLURM and systemd send their signal to the workers too. But the parent process finishes
    its current training step before it stops, and needs the workers for that.
    """
    if numbers := _stopping_signals():
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        threading.Thread(target=_await_parent, args=(numbers,), daemon=True).start()
    elif hasattr(os, "setpgrp"):
        os.setpgrp()


def _await_parent(numbers: set[int]) -> None:
    while signal.sigwaitinfo(numbers).si_pid != os.getppid():
        pass
    os._exit(0)
