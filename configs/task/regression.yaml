# Predicts one or more numbers for each sample.
name: regression
loss: mse  # The choices are mse, mae and huber.
headline: r2  # The primary metric: r2, mae or rmse.
