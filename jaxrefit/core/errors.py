"""The errors that jaxrefit raises."""

from collections.abc import Collection
from numbers import Integral
from typing import Any


class RefitError(Exception):
    """Base of every error that jaxrefit raises on bad input or data."""


class InputError(RefitError, ValueError):
    """An argument that jaxrefit cannot use."""


class MismatchError(RefitError, ValueError):
    """Weights that are not the ones a delta or a version describes."""


class CorruptError(RefitError, ValueError):
    """Stored bytes that are damaged, cut short, or of a format this release cannot read."""


class StoreError(RefitError, OSError):
    """A read or a write that the object store did not carry out."""


class SupersededError(RefitError):
    """A publisher whose store was cleared, or taken over by a newer publisher."""


class PartialWriteError(RefitError):
    """A failure that came after donated weights had been written to.

    ``weights`` is what survives, in the kind of tree that was given, with a
    ``jax.ShapeDtypeStruct`` for each lost leaf. Do not serve it; ``Subscriber.pull`` repairs it.
    """

    def __init__(self, message: str, weights: Any = None) -> None:
        super().__init__(message)
        self.weights = weights


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Refuses a ``value`` that is not one of ``choices``."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name}: expected one of {list(choices)}, found {value!r}.")


def check_count(name: str, value: object, minimum: int) -> int:
    """Returns ``value`` if it is an integer of at least ``minimum``."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name}: expected an integer of at least {minimum}, found {value!r}.")
    return int(value)
