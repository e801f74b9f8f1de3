"""The entry point of `python -m stn`. torchrun launches this module too."""

import sys

from stn.cli import main

if __name__ == "__main__":
    sys.exit(main())
