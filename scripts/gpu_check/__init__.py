"""The implementation of scripts/check_gpu."""
