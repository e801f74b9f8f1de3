"""All that decides for the user: suggested settings, trials, starting weights and `stn choose`.

It looks at the data, writes ordinary settings, and calls the trainer in `stn.training`. The trainer
and all below it take their settings as given.
"""
