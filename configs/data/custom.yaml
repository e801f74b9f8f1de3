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
# 0 turns off the caching of samples in memory. The data set may apply random augmentations, and a
# cached sample would keep the same augmentation in every epoch.
cache_mb: 0
