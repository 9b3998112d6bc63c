"""Runs the command line as `python -m narrowgemm`."""

import sys

from narrowgemm.cli import main

if __name__ == "__main__":
    sys.exit(main())
