# Validates, keeps and deploys a moving average of the weights.
ema:
  _target_: stn.training.callbacks.MovingAverage
  decay: 0.99  # it looks back 1 / (1 - decay) steps, and less early in the run
