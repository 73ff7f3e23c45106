"""Changes to one batch of leaves, in the order that its device programs take them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import jax
import numpy as np

from jaxrefit.core.batches import Batch
from jaxrefit.core.digest import add_changes
from jaxrefit.delta import kernels
from jaxrefit.delta.spool import Spool


@dataclass(frozen=True)
class Patch:
    """Steps to add to the words of a batch, wrapping around.

    A *lane* is one shard of one leaf. The changes are sorted by lane, shards first.

    Attributes:
        counts: The changes in each lane: ``[shards, leaves]``.
        positions: Each change's row-major position in its shard, as uint32.
        steps: Each change's new word minus its old one.
    """

    batch: Batch
    counts: np.ndarray
    positions: np.ndarray
    steps: np.ndarray

    @classmethod
    def empty(cls, batch: Batch) -> Self:
        """A patch that changes nothing, but makes the batch's programs compile."""
        counts = np.zeros((batch.layout.shards, len(batch.indices)), np.int64)
        return cls(batch, counts, np.zeros(0, np.uint32), np.zeros(0, batch.layout.word_dtype))

    @classmethod
    def route(
        cls, batch: Batch, members: np.ndarray, coordinates: Sequence[np.ndarray], steps: np.ndarray
    ) -> Self:
        """The patch for changes at logical ``coordinates`` in the batch's leaves ``members``.

        Changes to shards that only other processes hold are dropped.
        """
        layout, width = batch.layout, len(batch.indices)
        shards, positions = np.zeros((2, len(steps)), np.int64)
        grid = [n // m for n, m in zip(layout.leaf_word_shape, layout.shard_shape, strict=True)]
        for axis, cuts, length in zip(coordinates, grid, layout.shard_shape, strict=True):
            if cuts > 1:
                cell = axis // length
                shards, axis = shards * cuts + cell, axis - cell * length
            positions = positions * length + axis
        if layout.window:
            cells = np.ravel_multi_index(tuple((layout.origins // layout.shard_shape).T), grid)
            shards, kept = np.nonzero(shards == cells[:, None])
            members, positions, steps = members[kept], positions[kept], steps[kept]
        lanes = shards * width + members
        order = np.argsort(lanes, kind="stable")
        counts = np.bincount(lanes, minlength=layout.shards * width).reshape(-1, width)
        return cls(batch, counts, positions[order].astype(np.uint32), steps[order])

    def per_change(self, per_lane: np.ndarray) -> np.ndarray:
        """Repeats a value for each lane, or one that broadcasts to them, for each change."""
        return np.repeat(np.broadcast_to(per_lane, self.counts.shape), self.counts.ravel())

    def leaves(self) -> np.ndarray:
        """Each change's leaf, by its index in the tree."""
        return self.per_change(np.array(self.batch.indices))

    def coordinates(self) -> list[np.ndarray]:
        """Each change's logical coordinates among its leaf's words."""
        return self._coordinates(self.batch.layout.origins)

    def add_to_sums(self, sums: np.ndarray, old: np.ndarray) -> None:
        """Moves the digest's sums on, in place, given the words before the changes."""
        layout, factors = self.batch.layout, None
        if layout.window:
            factors = self.per_change(np.array(layout.window.factors, np.uint32)[:, None])
        add_changes(sums, self.leaves(), layout, self.coordinates(), old, old + self.steps, factors)

    def read(self, leaves: list[jax.Array]) -> np.ndarray:
        """The words that ``leaves`` hold where the changes go."""
        layout = self.batch.layout
        words, capacity = np.empty_like(self.steps), kernels.read_capacity(layout)
        for changes, slots in rounds(self.counts, capacity):
            positions = self._table(self.positions[changes], slots, capacity, 0)
            table = kernels.read_program(layout)(leaves, positions, *kernels.members(self.batch))
            words[changes] = np.asarray(table).take(slots)
        return words

    def add_to(self, leaves: list[jax.Array]) -> list[jax.Array]:
        """The leaves after the changes. It donates them."""
        layout, add = self.batch.layout, kernels.add_program(self.batch)
        capacity = kernels.write_capacity(layout, leaves[0].dtype)
        for changes, slots in rounds(self.counts, capacity):
            positions = self._table(self.positions[changes], slots, capacity, layout.shard_size)
            steps = self._table(self.steps[changes], slots, capacity, 0)
            leaves = jax.block_until_ready(
                add(leaves, positions, steps, *kernels.members(self.batch))
            )
        return leaves

    def read_host(self, words: Sequence[np.ndarray]) -> np.ndarray:
        """``read`` for whole leaves' words in NumPy."""
        found = np.empty_like(self.steps)
        for member, changes, where in self._host_runs():
            found[changes] = words[member][where]
        return found

    def add_to_host(self, words: Sequence[np.ndarray]) -> None:
        """``add_to`` for whole leaves' words in NumPy, in place."""
        for member, changes, where in self._host_runs():
            words[member][where] += self.steps[changes]

    def keep(self, spool: Spool) -> "Callable[[], Patch]":
        batch, counts = self.batch, self.counts
        positions, steps = spool.keep(self.positions), spool.keep(self.steps)
        return lambda: Patch(batch, counts, positions(), steps())

    def _coordinates(self, starts: np.ndarray) -> list[np.ndarray]:
        local = unravel(self.positions, self.batch.layout.shard_shape)
        return [
            axis + self.per_change(start[:, None]) if start.any() else axis
            for axis, start in zip(local, starts.T, strict=True)
        ]

    def _table(self, values: np.ndarray, slots: np.ndarray, capacity: int, fill: int) -> np.ndarray:
        table = np.full((*self.counts.shape, capacity), fill, values.dtype)
        table.reshape(-1)[slots] = values
        return table

    def _host_runs(self) -> Iterator[tuple[int, slice, tuple[np.ndarray, ...]]]:
        counts, coordinates = self.counts.ravel(), self._coordinates(self.batch.layout.starts)
        ends = np.cumsum(counts)
        for lane in np.flatnonzero(counts):
            changes = slice(ends[lane] - counts[lane], ends[lane])
            member = int(lane) % len(self.batch.indices)
            yield member, changes, tuple(axis[changes] for axis in coordinates)


def rounds(counts: np.ndarray, capacity: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each round, the changes it carries and their slots in a flat ``[lanes, capacity]``.

    There is always a first round, so that programs compile before the first change comes.
    """
    counts = counts.ravel()
    starts = np.cumsum(counts) - counts
    for first in range(0, max(counts.max(), 1), capacity):
        taken = np.clip(counts - first, 0, capacity)
        offsets = np.cumsum(taken) - taken
        serial = np.arange(taken.sum())
        yield (
            serial + np.repeat(starts + first - offsets, taken),
            serial + np.repeat(np.arange(counts.size) * capacity - offsets, taken),
        )


def unravel(positions: np.ndarray, shape: Sequence[int]) -> list[np.ndarray]:
    """``np.unravel_index``, at the speed of NumPy's vectorized division by a scalar."""
    rest, coordinates = positions.astype(np.int64, copy=False), []
    for length in shape[:0:-1]:
        quotient = rest // length
        coordinates.append(rest - quotient * length)
        rest = quotient
    return [rest, *coordinates[::-1]]
