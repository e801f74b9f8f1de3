"""The progress of a training run."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class RunState:
    """The counters and results that are needed to resume a training run.

    The only other state of a run is in the weights, the optimizer and the callbacks.
    """

    batches: int = 0
    samples: int = 0  # summed over all processes
    seconds: float = 0.0
    best: dict[str, Any] | None = None  # the best validation result: {"step": ..., "val": metrics}
    stopped: bool = False  # whether a callback stopped the run before its last step
    run_ids: dict[str, str] = field(default_factory=dict)  # the run's ID in each experiment tracker
