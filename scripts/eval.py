"""Evaluate a checkpoint. This script does the same as `stn eval`."""

import sys

from stn.cli import main

if __name__ == "__main__":
    sys.exit(main(["eval", *sys.argv[1:]]))
