"""Finds the words that differ between two states of a batch, on the devices that hold it."""

from collections.abc import Iterator

import jax
import numpy as np

from jaxrefit.core import bits
from jaxrefit.core.batches import Batch
from jaxrefit.delta import kernels
from jaxrefit.delta.patch import Patch, rounds


def chunk_size(budget: int) -> int:
    """How many changes the host handles at once, within about ``budget`` bytes of scratch."""
    return min(budget // 256, 2**21)


class Diff:
    """Compares at once, and brings the changes to the host on request.

    Attributes:
        counts: The changed words in each shard of each leaf: ``[shards, leaves]``.
    """

    def __init__(self, batch: Batch, old: list[jax.Array], new: list[jax.Array]) -> None:
        self._batch, self._leaves = batch, (old, new)
        self._masks, self._ends, totals = kernels.mask_program(batch.layout)(self._leaves)
        self.counts = np.asarray(totals).astype(np.int64)

    @property
    def changed(self) -> int:
        """The number of changed elements."""
        return int(self.counts.sum()) // bits.words_per_element(self._batch.layout.dtype)

    def chunks(self, skip: np.ndarray | bool = False) -> Iterator[tuple[Patch, np.ndarray]]:
        """Patches of bounded size, each with its old words, for the leaves not marked in ``skip``.

        Positions rise within each lane of a patch, though not from one patch to the next.
        """
        capacity = kernels.read_capacity(self._batch.layout)
        left, first = np.where(skip, 0, self.counts), 0
        while first == 0 or left.any():
            span = max(chunk_size(self._batch.budget) // (left.size * capacity), 1) * capacity
            yield self._chunk(np.minimum(left, span), first, capacity)
            left, first = np.maximum(left - span, 0), first + span

    def _chunk(self, counts: np.ndarray, first: int, capacity: int) -> tuple[Patch, np.ndarray]:
        layout = self._batch.layout
        compact = kernels.compact_program(layout)
        plan = list(rounds(counts, capacity))
        firsts = [kernels.constant(layout, first + n * capacity) for n in range(len(plan))]
        members = kernels.members(self._batch)
        tables = [compact(self._leaves, self._masks, self._ends, n, *members) for n in firsts]
        found = np.empty((counts.sum(), 3), np.uint32)
        for (changes, slots), table in zip(plan, tables, strict=True):
            found[changes] = np.asarray(table).reshape(-1, 3).take(slots, axis=0)
        positions, (old, new) = found[:, 0], found[:, 1:].T.astype(layout.word_dtype)
        lanes = np.repeat(np.arange(counts.size) << 32, counts.ravel())
        order = np.argsort(lanes | positions)
        return Patch(self._batch, counts, positions[order], (new - old)[order]), old[order]
