"""Where the checkout is. The operator tests use this too, and they run without the trainer."""

from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
