"""Arguments that must be arrays on the host, with errors that name them."""

from typing import Any

import jax
import numpy as np

from jaxrefit.core.errors import InputError


def on_host(name: str, value: Any) -> np.ndarray:
    """The whole of an array, in NumPy."""
    if isinstance(value, jax.core.Tracer):
        raise InputError(
            f"{name}: expected a concrete array, found a tracer. "
            "Return it from the jitted function, and make this call outside."
        )
    if _is_scattered(value):
        raise InputError(
            f"{name}: expected an array that this process holds whole, found one that spans "
            "processes. Pass this process's part, from multihost_utils."
            "global_array_to_host_local_array, or gather it with process_allgather."
        )
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name}: expected an array that NumPy can hold, found: {error}") from None


def integers(name: str, value: Any, axes: str | None = None) -> np.ndarray:
    """``on_host``, for integers with one dimension for each letter of ``axes``."""
    array = on_host(name, value)
    if not array.size and array.dtype.kind not in "iu":  # NumPy takes an empty list for floats.
        array = np.zeros(array.shape, np.int32)
    if array.dtype.kind not in "iu" or (axes is not None and array.ndim != len(axes)):
        shape = "" if axes is None else f" of shape ({', '.join(axes)})"
        raise InputError(
            f"{name}: expected integers{shape}, found {array.dtype}{list(array.shape)}."
        )
    return array


def local_pieces(name: str, value: Any) -> list[np.ndarray]:
    """The whole array, or else the shards of it that this process holds."""
    if not isinstance(value, jax.core.Tracer) and _is_scattered(value):
        return [np.asarray(shard.data) for shard in value.addressable_shards]
    return [on_host(name, value)]


def _is_scattered(value: Any) -> bool:
    return isinstance(value, jax.Array) and not (
        value.is_fully_addressable or value.is_fully_replicated
    )
