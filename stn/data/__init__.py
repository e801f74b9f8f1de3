"""From what the user asked for to batches. Only `distortions` and `sample_digits` are public.

Data flows one way: `spec` → `sources` list samples → `collect` decodes them with `readers` and
`preprocessing` → a task reads their `columns` → `splits` → `batches`.
"""

from stn.data import distortions
from stn.data._digits import sample_digits

__all__ = ["distortions", "sample_digits"]
