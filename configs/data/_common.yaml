# The settings that all data sources share.
batch_size: 64  # If several processes train together, each uses this batch size.
eval_batch_size: 256
num_workers: 2  # DataLoader workers. They are used only if the data is not held in memory.
# If the data has no validation or test split, that split is taken from the training samples. Each
# size is a fraction (if below 1) or a number of samples.
val_size: 0.1
test_size: 0.1
# If the test split is taken from the training samples, it gets at least this many samples of each
# class. For a small class, this minimum is lowered to a third of the class's size, rounded down.
min_test_per_class: 1
split_seed: 0
limit: null  # Use at most this many samples of each split.
distortion:  # A synthetic change to the images, such as a random rotation, applied in all splits.
  name: null
# One augmentation or a list of them. They are applied only in training, before the distortion.
augment: null
# How often training draws each class. By default, this is proportional to the size of the class.
# With `sqrt`, it is proportional to the square root of the size. With `equal`, all classes are
# drawn equally often.
balance: null
