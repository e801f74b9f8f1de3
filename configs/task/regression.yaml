# Predicts one or more numbers for each sample.
name: regression
loss: mse  # The choices are mse, mae and huber.
headline: r2  # The metric that selects the best checkpoint: r2, mae or rmse.
