"""Predict labels for images with a checkpoint: the same as `stn predict`."""

import sys

from stn.cli import main

if __name__ == "__main__":
    sys.exit(main(["predict", *sys.argv[1:]]))
