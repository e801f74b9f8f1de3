"""What is checked, in order of importance."""

from __future__ import annotations

from typing import NamedTuple


class Step(NamedTuple):
    share: int  # of the time; what a step leaves goes to the next
    tests: tuple[str, ...] = ()  # pytest's arguments; without any, the step is a program
    workers: int = 16
    both_paths: bool = True


STEPS = {
    "doctor": Step(60),
    "operators": Step(
        170,
        (
            *("tests/functional", "tests/backends/test_calls.py", "tests/cuda/test_vectors.py"),
            *("tests/cuda/test_determinism.py", "tests/cuda/test_filters.py"),
            *("-m", "not slow", "--shards=12"),
        ),
    ),
    "use": Step(
        80,
        (
            *("tests/cuda/gpu/test_streams.py", "tests/cuda/test_training.py"),
            "tests/cuda/test_registration.py",
            *("tests/functional/test_transforms.py", "-m", ""),  # its slow tests use Inductor
        ),
    ),
    "graph": Step(50),
    "registration": Step(40),
    "huge": Step(
        70,
        ("tests/cuda/test_limits.py", "tests/functional/test_huge.py", "-m", ""),
        workers=1,
        both_paths=False,
    ),
    "sanitizer": Step(50, ("tests/cuda/gpu/test_sanitizer.py",), workers=3, both_paths=False),
    "benchmark": Step(130),
}
