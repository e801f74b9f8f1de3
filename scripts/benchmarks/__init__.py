"""The parts of scripts/benchmark.py, and the benchmarks of layers and of whole trainings."""
