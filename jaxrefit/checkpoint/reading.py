"""Reads arrays onto their placements, and returns none that does not match its digest."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrefit.checkpoint import arrays, processes, storage, sums
from jaxrefit.checkpoint.arrays import Box, Placement
from jaxrefit.checkpoint.manifest import Entry
from jaxrefit.checkpoint.messages import listed
from jaxrefit.core.bits import Shape
from jaxrefit.core.errors import CorruptError

_BATCH_BYTES = 2**30  # How much the host holds at once, unless one array is larger.


@dataclass(frozen=True, eq=False)
class Request:
    """The array under ``key``, or its slice ``index`` along ``axis``, fitted to ``shape``."""

    key: str
    shape: Shape
    placement: Placement
    axis: int | None = None
    index: int | None = None


class Reading:
    """Some requests of one checkpoint.

    Orbax puts an array that is wanted once and as it is straight onto its sharding. Any other is
    read whole on the host, since only the whole can be verified, and is cut there.
    """

    def __init__(self, path: Path, entries: Mapping[str, Entry], requests: list[Request]) -> None:
        self._path, self._entries = path, entries
        self._requests: dict[str, list[Request]] = defaultdict(list)
        for request in requests:
            self._requests[request.key].append(request)
        self._results: dict[Request, Any] = {}
        self._shares: dict[str, int] = {}  # Of arrays that span processes.
        self._replicas: dict[str, int] = {}

    def read(self) -> None:
        """This process's own work, which needs no other."""
        direct = {key: group[0] for key, group in self._requests.items() if self._is_direct(group)}
        if direct:
            self._read_directly(direct)
        rest = {key: self._entries[key] for key in self._requests if key not in direct}
        for key, values in verified(self._path, rest):
            for request in self._requests[key]:
                self._results[request] = _cut(values, request, rest[key], self._requests[key])

    def results(self, *, together: bool) -> dict[Request, Any]:
        """The arrays, once those that span processes have been verified by all ``together``."""
        everyone = processes.exchange(self._shares) if together else []
        totals = {key: sum(theirs.get(key, 0) for theirs in everyone) for key in self._shares}
        _check(self._path, self._entries, totals, self._replicas)
        return {
            request: arrays.finished(array, prng=entry.prng, weak=entry.weak)
            for request, array in self._results.items()
            for entry in [self._entries[request.key]]
        }

    def _is_direct(self, group: list[Request]) -> bool:
        entry = self._entries[group[0].key]
        return (
            _is_whole(group, entry)
            and group[0].placement.sharding is not None
            and entry.nbytes > 0
            and entry.stored_dtype == entry.raw_dtype
        )

    def _read_directly(self, direct: dict[str, Request]) -> None:
        entries = {key: self._entries[key] for key in direct}
        wanted = {key: _stored(entries[key], r.placement.sharding) for key, r in direct.items()}
        loaded = storage.load(self._path, wanted)
        for keys in _batches(entries):
            self._verify({key: loaded[key] for key in keys})
        self._results.update({request: loaded[key] for key, request in direct.items()})

    def _verify(self, loaded: dict[str, jax.Array]) -> None:
        """Counts each shard once for each device that has it, since processes read their own."""
        shards, holders = {}, {}
        for key, array in loaded.items():
            shards[key] = {box: arrays.host_view(x) for box, x in arrays.shards_of(array).items()}
            holders[key] = Counter(
                arrays.box_of(shard.index, array.shape) for shard in array.addressable_shards
            )
            size = math.prod(array.sharding.shard_shape(array.shape))
            self._replicas[key] = array.sharding.num_devices * size // array.size
        totals = sums.shard_sums(shards, holders)
        for key, array in loaded.items():
            if arrays.spans_processes(array):
                self._shares[key] = totals.pop(key)
        _check(self._path, self._entries, totals, self._replicas)


def verified(path: Path, entries: Mapping[str, Entry]) -> Iterator[tuple[str, np.ndarray]]:
    """Whole arrays on the host, a batch at a time."""
    for keys in _batches(entries):
        wanted = {key: _stored(entries[key], None) for key in keys if entries[key].nbytes}
        loaded = storage.load(path, wanted) if wanted else {}
        shards = {key: {arrays.whole(x.shape): x} for key, x in loaded.items()}
        _check(path, entries, sums.shard_sums(shards))
        del shards
        for key in keys:
            entry = entries[key]
            values = (
                loaded.pop(key) if entry.nbytes else np.zeros(entry.raw_shape, entry.stored_dtype)
            )
            yield key, values.view(entry.raw_dtype)


def _is_whole(group: list[Request], entry: Entry) -> bool:
    return len(group) == 1 and group[0].axis is None and group[0].shape == entry.shape


def _cut(values: np.ndarray, request: Request, entry: Entry, group: list[Request]) -> Any:
    if request.placement.on_host and _is_whole(group, entry) and values.flags.writeable:
        return values
    if request.axis is not None:
        values = np.moveaxis(values, request.axis, 0)[request.index, ...]

    def fill(box: Box, shard: np.ndarray) -> None:
        if shared := arrays.overlap(arrays.whole(values.shape), box):
            arrays.copy_bits(shard[shared[1]], values[shared[0]])

    return arrays.assemble(request.shape + entry.key_shape, values.dtype, request.placement, fill)


def _stored(entry: Entry, sharding: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(entry.raw_shape, entry.stored_dtype, sharding=sharding)


def _batches(entries: Mapping[str, Entry]) -> Iterable[list[str]]:
    batches: list[list[str]] = []
    size = math.inf
    for key, entry in entries.items():
        if size + entry.nbytes > _BATCH_BYTES:
            batches.append([])
            size = 0
        batches[-1].append(key)
        size += entry.nbytes
    return batches


def _check(
    path: Path,
    entries: Mapping[str, Entry],
    totals: Mapping[str, int],
    replicas: Mapping[str, int] | None = None,
) -> None:
    damaged = [
        key
        for key, total in totals.items()
        if (total - int(entries[key].digest, 16) * (replicas or {}).get(key, 1)) % sums.MODULUS
    ]
    if damaged:
        raise CorruptError(
            f"{path} is damaged. These arrays do not match their digests:{listed(damaged)}\n"
            "Copy the checkpoint again, or load an earlier one."
        )
