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
# Caching is off, because a cached sample would keep the same random transform in every epoch.
cache_mb: 0
