"""Temporarily changing the log level of other libraries."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def logging_at(level: int, *names: str) -> Iterator[None]:
    previous_levels = {logger: logger.level for logger in map(logging.getLogger, names)}
    try:
        for logger in previous_levels:
            logger.setLevel(level)
        yield
    finally:
        for logger, previous in previous_levels.items():
            logger.setLevel(previous)
