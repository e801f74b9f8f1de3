# Uses a moving average of the weights for validation and for the saved model.
ema:
  _target_: stn.training.callbacks.MovingAverage
  decay: 0.99  # Averages about the last 1 / (1 - decay) steps (fewer steps early in training).
