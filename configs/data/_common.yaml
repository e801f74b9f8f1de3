# The settings that all data sources share.
batch_size: 64  # If several processes train together, each uses this batch size.
eval_batch_size: 256
num_workers: 2  # DataLoader workers. They are used only if the data is not held in memory.
# If the data has no validation or test split, that split is taken from the training samples. Each
# size is a fraction (if below 1) or a number of samples.
val_size: 0.1
test_size: 0.1
# If the test split is taken from the training samples, it gets at least this many samples of each
# class. This applies only to classes with three or more samples.
min_test_per_class: 1
split_seed: 0
limit: null  # Use at most this many samples of each split.
distortion:  # The distortion is applied to all splits.
  name: null
# One augmentation or a list of them. They are applied only in training, before the distortion.
augment: null
balance: null  # If this is `sqrt` or `equal`, training draws rare classes more often.
