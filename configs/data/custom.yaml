# Your own PyTorch data set, as in data=my_package.my_module.MyDataset.
defaults:
  - _common
  - _self_

name: null
root: null  # If set, this is passed to the data set's constructor as root=.
options: {}  # The other arguments of the data set's constructor.
target_columns: null  # Names for the numeric targets that the data set returns.
image_size: null
channels: null
resize: stretch
cache_mb: 0  # Caching is off, because it would apply the data set's random transforms only once.
