"""A progress bar, for long work in a terminal or a notebook."""

import sys
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


def progress(items: Iterable[T], description: str, *, verbose: bool = True) -> Iterable[T]:
    """``items``, with a bar once they have taken a second. Logs and pipes never get one."""
    if not verbose:
        return items
    from tqdm import tqdm

    # Jupyter's streams are not terminals, but they do redraw a line.
    in_notebook = "ipykernel" in sys.modules
    return tqdm(items, description, delay=1, leave=False, disable=False if in_notebook else None)
