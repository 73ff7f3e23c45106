"""A progress bar, for long work in a terminal or a notebook."""

import sys
import threading
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


def progress(
    items: Iterable[T], description: str, *, verbose: bool = True, total: int | None = None
) -> Iterable[T]:
    """``items``, with a bar once they have taken a second.

    Logs and pipes never get one. Nor does work in the background, which would draw over the
    caller's output.
    """
    if not verbose or threading.current_thread() is not threading.main_thread():
        return items
    from tqdm import tqdm

    # Jupyter's streams are not terminals, but they do redraw a line.
    in_notebook = "ipykernel" in sys.modules
    disable = False if in_notebook else None
    return tqdm(items, description, total=total, delay=1, leave=False, disable=disable)
