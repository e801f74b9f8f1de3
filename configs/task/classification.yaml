# Predicts one label for each sample.
name: classification
