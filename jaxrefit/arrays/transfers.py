"""Arrays on their way between the host and the devices."""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Sharding

from jaxrefit.arrays.programs import new_handle, outside_callers_mesh, own_context
from jaxrefit.arrays.sharding import Array, ShardedSpec, jax_holds, pinned_sharding
from jaxrefit.core import dtypes
from jaxrefit.core.boxes import Box, box_of, copy_bits, slices, whole
from jaxrefit.core.dtypes import Shape
from jaxrefit.core.errors import InputError, PeerError
from jaxrefit.core.group import Group


def to_device(leaves: Sequence[Array], spec: ShardedSpec) -> list[jax.Array]:
    """Leaves or their words, from anywhere, as arguments for a program of ``spec``.

    On CPU the result may share memory with a NumPy input, whatever ``may_alias`` says.
    """
    placed = []
    for leaf in leaves:
        if spec.on_host and not jax_holds(leaf.dtype):
            leaf = np.asarray(leaf)
        if isinstance(leaf, np.ndarray):
            if leaf.dtype != spec.word_dtype:
                leaf = dtypes.host_words(leaf.astype(spec.dtype, copy=False))
        elif pinned_sharding(leaf) == spec.sharding:
            placed.append(leaf)
            continue
        elif spec.sharding is None:  # Only a trip through the host frees a committed array.
            placed.extend(to_device([np.asarray(leaf)], spec))
            continue
        with own_context(spec):
            sent = as_integers(leaf) if isinstance(leaf, jax.Array) else leaf
            moved = jax.device_put(sent, spec.sharding)
            placed.append(moved if sent is leaf else from_integers(moved, leaf.dtype))
    return placed


def as_integers(array: jax.Array) -> jax.Array:
    """XLA may widen a narrow float just to move it between devices, which rewrites NaN payloads.

    So such an array is moved as integers, by a program in which no float can be seen.
    """
    if not dtypes.is_float(array.dtype) or array.dtype.itemsize > 2:
        return array
    bits = dtypes.itemsize_bits(array.dtype)
    return lax.bitcast_convert_type(array, dtypes.DTYPES[f"uint{bits}"])


def from_integers(array: jax.Array, dtype: np.dtype) -> jax.Array:
    """The inverse of ``as_integers``, with the very sharding that the array has."""
    return array if array.dtype == dtype else _bitcaster(array.sharding, dtype)(array)


@functools.lru_cache(maxsize=256)
def _bitcaster(sharding: Sharding, dtype: np.dtype) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(lambda array: lax.bitcast_convert_type(array, dtype), out_shardings=sharding)


def from_shards(shards: Sequence[np.ndarray], spec: ShardedSpec) -> Array:
    """The leaf with these words in its shards. It takes ownership of them."""
    values = [dtypes.host_values(words, spec.local_shape, spec.dtype) for words in shards]

    def shard_at(box: Box) -> np.ndarray:
        cell = [axis.start // max(len(axis), 1) for axis in box]
        return values[int(np.ravel_multi_index(cell or [0], spec.grid))]

    with own_context(spec):
        return assemble(spec, shard_at)


def assemble(spec: ShardedSpec, shard_at: Callable[[Box], np.ndarray]) -> Array:
    """The array whose shards ``shard_at`` gives, each once. It takes ownership of their memory."""
    if spec.on_host:
        return shard_at(whole(spec.shape))
    with own_settings():
        if spec.sharding is None:
            return jax.device_put(shard_at(whole(spec.shape)))
        cached = functools.cache(shard_at)  # JAX asks once for each replica.

        def shard(index: Any) -> np.ndarray:
            return cached(box_of(index, spec.shape))

        return jax.make_array_from_callback(spec.shape, spec.sharding, shard, spec.dtype)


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


@contextlib.contextmanager
def own_settings() -> Iterator[None]:
    """Leaves the caller's guards, and their mesh, which arrays on other devices clash with."""
    with jax.transfer_guard("allow"), outside_callers_mesh():
        yield


def host_view(shard: jax.Array) -> np.ndarray:
    """The values of a one-device array, of which it keeps no host copy."""
    with own_settings():
        return np.asarray(new_handle(shard))


def shards_of(array: jax.Array) -> dict[Box, jax.Array]:
    """This process's shards, each once."""
    return {box_of(shard.index, array.shape): shard.data for shard in array.addressable_shards}


def to_host(array: Any) -> np.ndarray:
    """A whole array, all of which is in this process."""
    if isinstance(array, np.ndarray):
        return array
    if array.is_fully_replicated:
        return host_view(array.addressable_data(0))
    result = np.empty(array.shape, array.dtype)
    with own_settings():
        for shard in array.addressable_shards:
            if shard.replica_id == 0:
                copy_bits(result[shard.index], np.asarray(new_handle(shard.data)))
    return result


def spans_processes(array: object) -> bool:
    return isinstance(array, jax.Array) and not array.is_fully_addressable


def gather_to_host(array: Any, group: Group) -> np.ndarray:
    """A whole array in NumPy. If it spans processes, all of them make this call, as ``group``.

    Shards travel as bytes, since gathering bfloat16 itself rewrites NaN payloads on CPU.
    """
    if not _is_scattered(array):
        return to_host(array)
    from jax.experimental import multihost_utils

    owners: dict[Box, set[int]] = defaultdict(set)
    for device, index in array.sharding.devices_indices_map(array.shape).items():
        owners[box_of(index, array.shape)].add(device.process_index)
    to_send: list[list[Box]] = [[] for _ in range(jax.process_count())]
    for box, processes in owners.items():
        to_send[min(sorted(processes), key=lambda process: len(to_send[process]))].append(box)
    shape, shards = array.sharding.shard_shape(array.shape), shards_of(array)
    outgoing = np.zeros((max(map(len, to_send)), math.prod(shape)), array.dtype)
    for row, box in zip(outgoing, to_send[jax.process_index()], strict=False):
        copy_bits(row.reshape(shape), host_view(shards[box]))
    group.gather("gather an array", after_long_work=True)  # A collective has no timeout.
    try:
        with own_settings():
            incoming = multihost_utils.process_allgather(outgoing.view(np.uint8))
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        raise PeerError(f"Could not gather an array from the other processes: {error}") from error
    result = np.empty(array.shape, array.dtype)
    for boxes, rows in zip(to_send, incoming, strict=True):
        for box, row in zip(boxes, rows, strict=False):
            copy_bits(result[slices(box)], row.view(array.dtype).reshape(shape))
    return result


def holders(sharding: Sharding, shape: Shape) -> dict[Box, list[Any]]:
    """This process's devices, by the shard that they hold."""
    devices = defaultdict(list)
    for device, index in sharding.addressable_devices_indices_map(shape).items():
        devices[box_of(index or (), shape)].append(device)
    return devices
