"""Train a model: the same as `stn train`."""

import sys

from stn.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
