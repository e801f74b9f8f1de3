"""A training run's folder, logs and checkpoints, and the code that stops and resumes a run."""
