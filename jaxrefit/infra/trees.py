"""Telling a flattened dict from a nested one."""

from collections.abc import Mapping
from typing import Any

from flax import nnx

from jaxrefit.core.errors import InputError


def is_flatten(pytree: Mapping[Any, Any] | nnx.FlatState) -> bool:
    """Whether the keys are tuples, as ``flax.traverse_util.flatten_dict`` makes them.

    >>> is_flatten({("a", "b"): 1}), is_flatten({"a": {"b": 1}}), is_flatten({})
    (True, False, False)
    """
    if isinstance(pytree, nnx.FlatState):
        return True
    if not isinstance(pytree, Mapping):
        raise InputError(f"pytree: expected a mapping, found {type(pytree).__name__}.")
    return bool(pytree) and all(isinstance(key, tuple) for key in pytree)
