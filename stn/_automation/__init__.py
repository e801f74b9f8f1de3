"""Automatic choices: suggested settings, trial runs, starting weights and `stn choose`.

This package inspects the data, produces ordinary settings, and passes them to the trainer in
`stn.training`. The trainer and the packages that it imports never choose settings themselves.
"""
