"""`python -m stn`, which is also what torchrun launches."""

import sys

from stn.cli import main

if __name__ == "__main__":
    sys.exit(main())
