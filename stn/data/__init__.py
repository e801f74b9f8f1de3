"""From what the user asked for to batches. Of this package, `stn.data.distortions` is public.

Data flows one way: `spec` → `sources` list samples → `collect` decodes them with `readers` and
`preprocessing` → a task reads their `columns` → `splits` → `batches`.
"""

from stn.data import distortions

__all__ = ["distortions"]
