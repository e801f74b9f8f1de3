"""Where samples come from: readers, splits, batches and `stn.data.distortions`."""

from stn.data._errors import InputError

__all__ = ["InputError"]
