"""The steps of the GPU check, in order of importance."""

from __future__ import annotations

from typing import NamedTuple


class CheckStep(NamedTuple):
    # The total time limit is divided among the steps in proportion to this number. Any unused time
    # goes to the later steps.
    time_weight: int
    tests: tuple[str, ...] = ()  # The pytest arguments. If empty, the step runs a script instead.
    workers: int = 16
    # If true, the operators are tested both with and without the C++ extension. If false, they are
    # tested only with it.
    both_paths: bool = True


STEPS = {
    "doctor": CheckStep(60),
    "operators": CheckStep(
        170,
        (
            *("tests/functional", "tests/backends/test_calls.py", "tests/cuda/test_vectors.py"),
            *("tests/cuda/test_determinism.py", "tests/cuda/test_filters.py"),
            "tests/cuda/test_edge_directions.py",
            *("-m", "not slow", "--shards=12"),
        ),
    ),
    "use": CheckStep(
        80,
        (
            *("tests/cuda/gpu/test_streams.py", "tests/cuda/test_training.py"),
            *("tests/cuda/test_registration.py", "tests/cuda/test_sets.py"),
            # The empty `-m` marker filter makes pytest also run the slow tests, which use Inductor.
            *("tests/functional/test_transforms.py", "-m", ""),
        ),
    ),
    "graph": CheckStep(50),
    "registration": CheckStep(40),
    "huge": CheckStep(
        70,
        ("tests/cuda/test_limits.py", "tests/functional/test_huge.py", "-m", ""),
        workers=1,
        both_paths=False,
    ),
    "sanitizer": CheckStep(50, ("tests/cuda/gpu/test_sanitizer.py",), workers=3, both_paths=False),
    "benchmark": CheckStep(130),
}
