# Uses a moving average of the weights for validation and for the saved model.
ema:
  _target_: stn.training.callbacks.MovingAverage
  decay: 0.99  # The average spans about 1 / (1 - decay) steps, and fewer early in the run.
