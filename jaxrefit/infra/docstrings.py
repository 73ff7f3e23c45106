"""Text that several docstrings share."""

from collections.abc import Callable
from typing import TypeVar

from jaxrefit.core.errors import InputError

T = TypeVar("T")


def add_start_docstrings(*docstr: str) -> Callable[[T], T]:
    """A decorator that puts these strings, joined as they are, before a docstring.

    >>> @add_start_docstrings("Shared. ")
    ... def step():
    ...     "Its own."
    >>> step.__doc__
    'Shared. Its own.'
    """
    for text in docstr:
        if not isinstance(text, str):
            raise InputError(
                f"docstr: expected strings, found {type(text).__name__}. "
                'Write @add_start_docstrings("...").'
            )

    def decorate(target: T) -> T:
        target.__doc__ = "".join(docstr) + (target.__doc__ or "")
        return target

    return decorate
