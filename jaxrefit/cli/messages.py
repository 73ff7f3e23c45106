"""How every command reports an error."""

import sys

from jaxrefit.core.reports import printable


def print_error(error: Exception) -> None:
    print("jaxrefit: error:", printable(str(error), keep="\n"), file=sys.stderr)
