# The keys that every data source has.
batch_size: 64  # per process
eval_batch_size: 256
num_workers: 2  # only for sets that are not held in memory
# Splits that the data lacks are cut from its training samples: a share below 1, or a count.
val_size: 0.1
test_size: 0.1
min_test_per_class: 1  # in a test split that is cut, for classes of three samples or more
split_seed: 0
limit: null  # at most this many samples in each split
distortion:  # for all splits
  name: null
augment: null  # for training only, before the distortion: one, or a list
balance: null  # sqrt or equal: rare classes are drawn more often
