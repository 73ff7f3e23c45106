"""The words that a program has marked in a batch, as positions on the host."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxrefit.core.batches import Batch
from jaxrefit.delta import kernels, masks
from jaxrefit.delta.rounds import Rounds, ahead

# Takes a round's positions. It returns tables with a value for each, and then one other result.
Reader = Callable[[Any], tuple[tuple[jax.Array, ...], Any]]


def chunk_size(budget: int) -> int:
    """How many changes the host handles at once, within about ``budget`` bytes of scratch."""
    return min(budget // 128, 2**21)


class Chunk:
    """Some marks, sorted by lane and then by position, and what was read at them.

    Attributes:
        counts: The marks in each lane: ``[shards, leaves]``.
        columns: For each table that the reader returns, its value at each mark.
        extras: The reader's other result for each round.
    """

    def __init__(self, counts: np.ndarray, positions: np.ndarray) -> None:
        self.counts, self.positions = counts, positions
        self.columns: list[np.ndarray] = []
        self.extras: list[Any] = []

    def collect(self, rounds: Rounds, results: Iterator[Any]) -> None:
        for number, (tables, extra) in enumerate(ahead(results)):
            self.columns = self.columns or [np.empty(rounds.total, x.dtype) for x in tables]
            for table, column in zip(tables, self.columns, strict=True):
                rounds.collect(number, table, column)
            self.extras.append(extra)


class Selection:
    """Takes the result of a marking program, and waits for it only when asked for the marks."""

    def __init__(self, batch: Batch, marks: tuple[jax.Array, ...], stride: int) -> None:
        self._batch, self._stride = batch, stride
        self._masks, self._by_block, self._totals = marks

    @functools.cached_property
    def counts(self) -> np.ndarray:
        """The marks in each shard of each leaf: ``[shards, leaves]``."""
        return np.asarray(self._totals).astype(np.int64)

    def chunks(self, read: Reader, skip: np.ndarray | bool = False) -> Iterator[Chunk]:
        """At least one chunk, and none of more than a bounded size, for the leaves not in ``skip``.

        A lane's positions also rise from one chunk to the next.
        """
        layout, counts = self._batch.layout, np.where(skip, 0, self.counts)
        capacity = kernels.capacity(layout)
        span = max(chunk_size(self._batch.budget) // counts.size, masks.BLOCK)
        span = max(span // capacity, -(-masks.BLOCK // capacity)) * capacity
        find = self._on_host if kernels.on_cpu(layout) else self._on_device
        return find(read, counts, span)

    def _on_device(self, read: Reader, left: np.ndarray, span: int) -> Iterator[Chunk]:
        layout = self._batch.layout

        def locate_and_read(first: int) -> Any:
            start = kernels.constant(layout, first)
            positions = masks.locate_program(layout)([], self._masks, self._by_block, start)
            tables, extra = read(positions)
            return (positions, *tables), extra

        for first in range(0, max(left.max(), 1), span):
            chunk = Chunk(np.clip(left - first, 0, span), np.zeros(0, np.uint32))
            rounds = Rounds(layout, chunk.counts)
            firsts = range(first, first + len(rounds) * rounds.capacity, rounds.capacity)
            chunk.collect(rounds, map(locate_and_read, firsts))
            chunk.positions = chunk.columns.pop(0)
            yield chunk

    def _on_host(self, read: Reader, counts: np.ndarray, span: int) -> Iterator[Chunk]:
        """NumPy visits only the masks that have a mark, and compiles nothing."""
        layout, lanes = self._batch.layout, np.flatnonzero(counts)
        words = _lanes(self._masks, lanes)
        crowded = _lanes(self._by_block, np.flatnonzero(counts > span))
        befores = [np.cumsum(np.append(0, lane)) for lane in crowded]
        start, blocks = 0, self._masks.shape[2]
        while start < blocks:
            stops = (x.searchsorted(x[start] + span, "right") - 1 for x in befores)
            stop, found = int(min(stops, default=blocks)), np.zeros(counts.size, np.int64)
            found[lanes], positions = _expand([lane[start:stop] for lane in words], self._stride)
            chunk = Chunk(found.reshape(counts.shape), positions + np.uint32(start * masks.BLOCK))
            rounds = Rounds(layout, chunk.counts)
            chunk.collect(rounds, map(read, rounds.tables(chunk.positions, layout.shard_size)))
            yield chunk
            start = stop


def _lanes(table: jax.Array, lanes: np.ndarray) -> list[np.ndarray]:
    """Views of some lanes of a table on CPU. ``np.asarray`` would copy a sharded one."""
    if not lanes.size:
        return []
    shards, leaves = table.shape[:2]
    rows = (
        {0: np.asarray(table)}
        if shards == 1
        else {shard.index[0].start: np.asarray(shard.data) for shard in table.addressable_shards}
    )
    return [rows[lane // leaves][0, lane % leaves] for lane in lanes.tolist()]


def _expand(lanes: list[np.ndarray], stride: int) -> tuple[np.ndarray, np.ndarray]:
    """The number of marks in each lane's masks, and their rising positions."""
    if not lanes:
        return np.zeros(0, np.int64), np.zeros(0, np.uint32)
    length = lanes[0].size * 32
    place = np.uint32 if length * len(lanes) < 2**32 else np.uint64
    used = np.empty((len(lanes), *lanes[0].shape), bool)
    for lane, flags in zip(lanes, used, strict=True):
        np.not_equal(lane, 0, out=flags)
    numbers = np.flatnonzero(used)
    cuts = numbers.searchsorted(np.arange(len(lanes) + 1) * lanes[0].size).tolist()
    words = np.concatenate(
        [
            lane.reshape(-1).take(numbers[cuts[n] : cuts[n + 1]] - n * lane.size)
            for n, lane in enumerate(lanes)
        ]
    )
    numbers = numbers.astype(place)
    firsts = numbers // stride * (31 * stride) + numbers
    found = [firsts[:0]]
    while words.size:  # Each turn takes the lowest mark of every mask that has one left.
        rest = words & (words - 1)
        found.append(firsts + np.bitwise_count((words ^ rest) - 1).astype(place) * stride)
        more = np.flatnonzero(rest != 0)
        words, firsts = rest.take(more), firsts.take(more)
    places = np.concatenate(found)
    places.sort()
    counts = np.diff(places.searchsorted((np.arange(len(lanes) + 1) * length).astype(place)))
    return counts, (places - places // length * length).astype(np.uint32, copy=False)
