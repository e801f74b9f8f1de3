"""The data pipeline, from the user's settings to batches.

Only `distortions` and `sample_digits` are public.

Data passes through this package's modules in the following order. `spec` holds the settings,
`sources` lists the samples, and `collect` decodes them with `readers` and `preprocessing`. A task,
such as classification, then reads the targets through `columns`. Finally, `splits` divides the
samples into train, val and test, and `batches` chooses the samples of each batch.
"""

from stn.data import distortions
from stn.data._digits import sample_digits

__all__ = ["distortions", "sample_digits"]
