"""Runs the command line as `python -m jaxrefit`."""

import sys

from jaxrefit.cli import main

if __name__ == "__main__":
    sys.exit(main())
