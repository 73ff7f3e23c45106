"""What a route may be. A row is the K expert ids of one token in one layer."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrefit.core.errors import InputError, check_count

FALLBACK = -1


def route_dtype(num_experts: int | None = None) -> np.dtype:
    """The narrowest signed dtype that holds every id, or int16 if the count is unknown.

    >>> print(route_dtype(128), route_dtype(129))
    int8 int16
    """
    if num_experts is None:
        return np.dtype(np.int16)
    if check_count("num_experts", num_experts, 1) > 2**31:
        raise InputError(f"num_experts: expected at most 2^31, found {num_experts}.")
    return np.dtype(np.min_scalar_type(-int(num_experts)))


def validate_routes(routes: Any, num_experts: int | None = None) -> None:
    """Raises unless each row of ``routes`` (..., K) holds distinct expert ids, or is all -1.

    It runs on the host. Of an array that spans processes, each process checks what it holds.
    """
    if num_experts is not None:
        check_count("num_experts", num_experts, 1)
    for piece in local_pieces("routes", routes):
        if piece.dtype.kind != "i":
            raise InputError(
                f"routes: expected a signed integer dtype, which can hold -1, found {piece.dtype}. "
                "Cast them to jr.routing.route_dtype(num_experts)."
            )
        check_rows("routes", piece, num_experts)


def check_rows(name: str, routes: np.ndarray, num_experts: int | None) -> None:
    """Names the first bad row of integers (..., K), and the rule that it breaks."""
    if routes.ndim == 0 or routes.shape[-1] == 0:
        raise InputError(f"{name}: expected shape (..., K) with K >= 1, found {routes.shape}.")
    faults = row_faults(routes, num_experts)
    bad = np.logical_or.reduce(list(faults.values()))
    if bad.any():
        at = first_index(bad)
        rule = next(rule for rule, broken in faults.items() if broken[at])
        raise InputError(
            f"{name}{list(at) or ''}: expected {rule}, found {routes[at].tolist()} "
            f"({bad.sum():,} of {bad.size:,} rows are bad)."
        )


def row_faults(routes: np.ndarray, num_experts: int | None) -> dict[str, np.ndarray]:
    """For each rule, which rows of ``routes`` (..., K) break it."""
    ordered = np.sort(routes, axis=-1)
    low, high = ordered[..., 0], ordered[..., -1]
    faults = {
        "no id below -1": low < FALLBACK,
        "-1 in every slot or in none": (low < 0) & (high >= 0),
        "distinct ids (pad with 0, 1, ..., K-1, not with zeros)": (
            (low >= 0) & (ordered[..., 1:] == ordered[..., :-1]).any(axis=-1)
        ),
    }
    if num_experts is not None:
        faults[f"ids below the number of experts, {num_experts}"] = high >= int(num_experts)
    return faults


def first_index(flags: np.ndarray) -> tuple[int, ...]:
    """Where the first true element is, in C order."""
    return tuple(int(i) for i in np.unravel_index(np.argmax(flags), np.shape(flags)))


def is_fallback(routes: np.ndarray) -> np.ndarray:
    return np.asarray((routes == FALLBACK).all(axis=-1))


def is_dummy(routes: np.ndarray) -> np.ndarray:
    return np.asarray((routes == np.arange(routes.shape[-1])).all(axis=-1))


def on_host(name: str, value: Any) -> np.ndarray:
    """The whole of an array, in NumPy."""
    if isinstance(value, jax.core.Tracer):
        raise InputError(
            f"{name}: expected a concrete array, found a traced one. "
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
    except ValueError as error:
        raise InputError(f"{name}: expected an array, but {error}") from error


def integers(name: str, value: Any, axes: str | None = None) -> np.ndarray:
    """``on_host``, for integers with one dimension for each letter of ``axes``."""
    array = on_host(name, value)
    if array.dtype.kind not in "iu" or (axes is not None and array.ndim != len(axes)):
        shape = "" if axes is None else f" of shape ({', '.join(axes)})"
        raise InputError(
            f"{name}: expected integers{shape}, found {array.dtype}{list(array.shape)}."
        )
    return array


def numbers(name: str, value: Any) -> np.ndarray:
    """``on_host``, as float64."""
    array = on_host(name, value)
    if not (array.dtype.kind in "iu" or jnp.issubdtype(array.dtype, jnp.floating)):
        raise InputError(f"{name}: expected real numbers, found {array.dtype}.")
    return array.astype(np.float64)


def checked_mask(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Booleans of ``shape``, from booleans or from zeros and ones."""
    mask = on_host(name, value)
    if mask.shape != shape or not ((mask == 0) | (mask == 1)).all():
        raise InputError(
            f"{name}: expected booleans of shape {list(shape)}, "
            f"found {mask.dtype}{list(mask.shape)}."
        )
    return mask.astype(bool)


def mask_of_lengths(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    """The mask (B, S) of samples that are padded on the right."""
    lengths, (samples, width) = integers(name, value, "B").astype(np.int64), shape
    if len(lengths) != samples:
        raise InputError(f"{name}: expected {samples}, one for each sample, found {len(lengths)}.")
    if (bad := (lengths < 0) | (lengths > width)).any():
        (at,) = first_index(bad)
        raise InputError(f"{name}[{at}]: expected 0 to {width}, found {lengths[at]}.")
    return np.arange(width) < lengths[:, None]


def fed_tokens(mask: np.ndarray) -> np.ndarray:
    """The tokens (B, S) that a rollout feeds forward: all of each sample's but the last."""
    return mask & (mask.cumsum(axis=1) < mask.sum(axis=1, keepdims=True))


def check_shape(name: str, array: np.ndarray, shape: tuple[int, ...], like: str) -> np.ndarray:
    if array.shape != shape:
        raise InputError(
            f"{name}: expected shape {list(shape)}, to go with {like}, found {list(array.shape)}."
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
