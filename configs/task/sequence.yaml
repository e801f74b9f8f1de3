# Predicts a fixed number of labels for each sample.
name: sequence
