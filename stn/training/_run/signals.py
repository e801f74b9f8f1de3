"""Records stop signals, so that all processes can save a checkpoint and then stop together."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

import torch
from lightning.pytorch import Trainer


class Stopped(SystemExit):
    """Raised when a signal stops the run, normally after a checkpoint has been saved.

    The exit code is 128 plus the signal's number, as in a shell.
    """

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.signal = signal.Signals(number)


class Signals:
    def __init__(self) -> None:
        self.number, self._time = 0, 0.0

    @contextmanager
    def catching(self, *numbers: int) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()
        previous = {number: signal.signal(number, self._record) for number in numbers if is_main}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _record(self, number: int, frame: FrameType | None) -> None:
        if not self.number:
            self.number, self._time = number, time.monotonic()
        # A second Ctrl-C stops training at once, without saving. It is ignored if it comes within
        # one second of the first signal, because some tools deliver a single Ctrl-C twice.
        elif number == signal.SIGINT and time.monotonic() - self._time > 1:
            raise Stopped(number)

    def synchronize(self, trainer: Trainer, flag: bool = False) -> tuple[int, int]:
        """Return the number of a stop signal, and whether any process passed `flag=True`.

        The number is the highest signal number that any training process has recorded. It is 0 if
        no process has received a signal.
        """
        if trainer.world_size == 1:
            return self.number, flag
        flags = torch.tensor([self.number, flag], device=trainer.strategy.root_device)
        torch.distributed.all_reduce(flags, torch.distributed.ReduceOp.MAX)
        number, raised = flags.tolist()
        return number, raised
