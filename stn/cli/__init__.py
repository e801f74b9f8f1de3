"""The `stn` command."""

from stn.cli._main import main

__all__ = ["main"]
