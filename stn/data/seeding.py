"""Seeding the global random generators, to make third-party code reproducible."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators of Python, numpy and torch, and restore their states on exit."""
    devices = [] if device is None or device.type == "cpu" else [device]
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cuda"):
        for set_seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            set_seed(seed)
        if devices:
            torch.get_device_module(device).manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
