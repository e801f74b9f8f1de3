"""Export a checkpoint: the same as `stn export`."""

import sys

from stn.cli import main

if __name__ == "__main__":
    sys.exit(main(["export", *sys.argv[1:]]))
