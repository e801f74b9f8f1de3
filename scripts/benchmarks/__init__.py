"""The implementation of scripts/benchmark.py, and standalone benchmarks of layers and training."""
