"""The implementation of scripts/study.py."""
