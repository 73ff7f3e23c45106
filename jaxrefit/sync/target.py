"""Replacing a server's leaves by whole arrays from anywhere, bit for bit."""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Format
from jax.sharding import Sharding

from jaxrefit.arrays.sharding import ShardedSpec
from jaxrefit.arrays.transfers import as_integers, from_integers, to_host
from jaxrefit.arrays.tree import Tree
from jaxrefit.arrays.weights import Flat, flatten
from jaxrefit.core.dtypes import Shape
from jaxrefit.core.errors import PartialWriteError
from jaxrefit.delta.donation import donatable
from jaxrefit.sync.runner import Value


class Target:
    """A server's weights, whose leaves are replaced a batch at a time.

    Attributes:
        leaves: The current leaves, in the order of ``tree``.
    """

    def __init__(self, weights: Any) -> None:
        self._flat: Flat = flatten(weights)
        self.tree = Tree.of(self._flat, allow_abstract=True, may_span=True)
        self.leaves = list(self._flat.leaves)
        self._has_donated = False

    def write(
        self,
        numbers: np.ndarray,
        batches: Iterable[list[Value]],
        *,
        donate: bool,
        sources: Sequence[Any] = (),
    ) -> Any:
        """Returns the weights with the new values. Leaves that get none are kept.

        Args:
            numbers: For each leaf here, the number of the source's leaf that it holds.
            sources: Arrays that must survive, even if they share memory with donated leaves.
        """
        holders = defaultdict(list)
        for index, number in enumerate(numbers.tolist()):
            holders[number].append(index)
        freeable = self._freeable(sources) if donate else set()
        try:
            for batch in batches:
                self._write_batch(batch, holders, freeable)
                batch.clear()  # Frees the temporaries before the next batch is made.
        except BaseException as error:
            if not self._has_donated:
                raise
            for index, leaf in enumerate(self.leaves):
                if isinstance(leaf, jax.Array) and leaf.is_deleted():
                    self.leaves[index] = self.tree.specs[index].abstract()
            weights = self._flat.rebuild(self.leaves)
            if not isinstance(error, Exception):
                raise
            raise PartialWriteError(
                f"The weights were donated and written to before this failure: {error}\n"
                "Do not serve them. Make the call again with this error's .weights to repair them.",
                weights,
            ) from error
        return self._flat.rebuild(self.leaves)

    def _freeable(self, sources: Sequence[Any]) -> set[int]:
        """The leaves whose memory holds none of ``sources``, and no state that is not a weight."""
        arrays = {n: leaf for n, leaf in enumerate(self.leaves) if isinstance(leaf, jax.Array)}
        devices = _devices(arrays.values())
        others = [x for x in (*sources, *self._flat.others) if _is_live(x)]
        if devices.isdisjoint(_devices(others)):  # Looking at every shard would take longer.
            return set(arrays)
        free = donatable([*arrays.values(), *others])
        return {index for index, is_free in zip(arrays, free, strict=False) if is_free}

    def _write_batch(
        self, batch: list[Value], holders: Mapping[int, list[int]], freeable: Collection[int]
    ) -> None:
        indices, arrays, may_alias = [], [], []
        for number, array, is_temporary in batch:
            for index in holders[number]:
                indices.append(index)
                arrays.append(array)
                may_alias.append(is_temporary and len(holders[number]) == 1)
        layouts = [_memory_layout(self._flat.leaves[index]) for index in indices]
        for index in indices:
            if index in freeable and not self.leaves[index].is_deleted():
                self._has_donated = True
                self.leaves[index].delete()
        placed = _place(arrays, [self.tree.specs[index] for index in indices], may_alias)
        for index, array, layout in zip(indices, placed, layouts, strict=True):
            if layout is not None and _memory_layout(array) != layout:
                array = jax.device_put(array, Format(layout, array.sharding))
            self.leaves[index] = array
        if any(value.is_temporary for value in batch):  # Or those of all batches would pile up.
            jax.block_until_ready([self.leaves[index] for index in indices])


def _place(arrays: list[Any], specs: list[ShardedSpec], may_alias: list[bool]) -> list[Any]:
    """The arrays where ``specs`` want them. One call moves all, so that the transfers overlap."""
    travelling = list(map(_for_travel, arrays, specs))
    may_alias = [x or a is not b for x, a, b in zip(may_alias, arrays, travelling, strict=True)]
    placed = list(map(_prepared, travelling, specs, may_alias))
    moving = [n for n, spec in enumerate(specs) if not spec.on_host]
    moved = jax.device_put(
        [placed[n] for n in moving],
        [specs[n].sharding for n in moving],
        may_alias=[may_alias[n] or not isinstance(placed[n], jax.Array) for n in moving],
    )
    for n, array in zip(moving, moved, strict=True):
        placed[n] = from_integers(array, specs[n].dtype)
    return placed


def _for_travel(array: Any, spec: ShardedSpec) -> Any:
    """The array in a form that ``device_put`` moves exactly."""
    if not spec.nbytes:
        return np.empty(spec.shape, spec.dtype)
    if not isinstance(array, jax.Array) or spec.sharding is None:
        return array
    if array.sharding.is_equivalent_to(spec.sharding, array.ndim):
        return array
    # In two cases JAX moves an array with a compiled program, which may rewrite NaN payloads: when
    # the shardings share a device, and when it splits an array that is whole on each device.
    shares_devices = not array.sharding.device_set.isdisjoint(spec.sharding.device_set)
    is_cut_up = array.is_fully_replicated and not spec.sharding.is_fully_replicated
    return as_integers(array) if shares_devices or is_cut_up else array


def _prepared(array: Any, spec: ShardedSpec, may_alias: bool) -> Any:
    """What to hand to ``device_put``, so that the result shares nothing with the caller's array."""
    if not isinstance(array, jax.Array):  # On CPU, JAX would keep using the caller's memory.
        return np.array(array)
    if spec.sharding is None:  # Only a trip through the host frees a committed array.
        return np.array(to_host(array)) if spec.on_host or array.committed else array
    if may_alias or _has_same_shards(array.sharding, spec.sharding, array.shape):
        return array
    # To change a sharding, JAX reuses the shards that are in place whatever may_alias says, and
    # leaves a host copy cached in its input. So it gets an array that nobody else holds.
    if not array.sharding.device_set.isdisjoint(spec.sharding.device_set):
        return jax.device_put(array, array.sharding, may_alias=False)
    shards = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(
        array.shape, array.sharding, shards, dtype=array.dtype
    )


@functools.lru_cache(maxsize=4096)
def _has_same_shards(first: Sharding, second: Sharding, shape: Shape) -> bool:
    """Whether each device of ``first`` would send its shard, as it is, to one of ``second``."""
    sent, received = (list(x.devices_indices_map(shape).values()) for x in (first, second))
    return sent == received


def _memory_layout(leaf: Any) -> Any:
    """The order of a leaf's axes in memory, which a server may have been compiled for."""
    return None if isinstance(leaf, np.ndarray) else leaf.format.layout


def _is_live(leaf: Any) -> bool:
    is_array = isinstance(leaf, jax.Array) and not leaf.is_deleted()
    return is_array and not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.extended)


def _devices(arrays: Iterable[jax.Array]) -> set[Any]:
    return {device for sharding in {x.sharding for x in arrays} for device in sharding.device_set}
