"""How far a run has come."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class RunState:
    """With the weights and the states of the optimizer and the callbacks, this is the whole run."""

    batches: int = 0
    samples: int = 0  # over all processes
    seconds: float = 0.0
    best: dict[str, Any] | None = None  # its `step`, and its `val` metrics
    stopped: bool = False  # by a callback, before its last step
    run_ids: dict[str, str] = field(default_factory=dict)  # at the trackers
