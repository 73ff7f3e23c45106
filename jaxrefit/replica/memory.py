"""Reading and writing the words of shards that lie in host memory, on the pool's threads."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrefit.core import boxes, pool
from jaxrefit.core.boxes import Box
from jaxrefit.wire import loops
from jaxrefit.wire.digest import add_sums
from jaxrefit.wire.layout import Layout
from jaxrefit.wire.tables import Table

_WORDS_OF_A_JOB = 2**21
_HASHED_AT_ONCE = 1024

_Array = np.ndarray
_TableArguments = tuple[_Array, _Array, _Array, _Array, _Array, _Array, _Array]


class HostMemory:
    """The words of some of a layout's shards.

    Args:
        addresses: For each shard, that of its frame, which is C-contiguous. A shard that is not in
            this memory has 0, and must not be named in any call.
        owner: What keeps those arrays alive.
    """

    def __init__(self, layout: Layout, addresses: np.ndarray, owner: object) -> None:
        self.layout = layout
        self.addresses = addresses
        self._owner = owner

    def sums(self, shards: np.ndarray) -> np.ndarray:
        """The digest's sums of some shards, read in full: uint32 ``[shards, 2]``."""
        sums = np.zeros((shards.size, 2), np.uint32)
        word_bytes = self.layout.word_bytes[shards]
        for size in set(word_bytes.tolist()):
            is_alike = word_bytes == size
            sums[is_alike] = self._sums(shards[is_alike], np.dtype(f"u{size}"))
        return sums

    def own_runs(self, tables: Sequence[Table]) -> list[Table]:
        """Of each table, the runs whose shards are in this memory."""
        own = [table.only(self.addresses[table.shards] != 0) for table in tables]
        return [table for table in own if table.shards.size]

    def check(self, tables: Sequence[Table]) -> np.ndarray:
        """See ``Shards.check``. Each table also gets its new words."""

        def check_one(table: Table) -> np.ndarray:
            return gains_of(table, self.find_new_words(table), self.layout)

        gains = np.zeros((self.addresses.size, 2), np.uint32)
        found = pool.run_together([functools.partial(check_one, table) for table in tables])
        for table, by_run in zip(tables, found, strict=True):
            add_sums(gains, table.shards, by_run)
        return gains

    def find_new_words(self, table: Table) -> np.ndarray:
        """Fills in ``table.words``, and returns them."""
        words = np.empty_like(table.diffs)
        loops.words.gather_and_add(*self._arguments(table), words)
        table.words = words
        return words

    def add(self, tables: Sequence[Table]) -> None:
        """Adds changes in place. The memory must be NumPy's: JAX alone writes to its buffers."""
        add = loops.words.add_in_place
        pool.run_together([functools.partial(add, *self._arguments(table)) for table in tables])

    def read_box(self, leaf: int, box: Box) -> tuple[np.ndarray, np.ndarray | None]:
        """See ``ReadBox``."""
        overlaps = [x for x in self.layout.overlaps(leaf, box) if self.addresses[x[0]]]
        for shard, shared in overlaps:
            if shared == box:
                return np.ascontiguousarray(self._view(shard, box)), None
        words = np.empty(boxes.shape_of(box), self.layout.word_dtypes[leaf])
        is_held = np.zeros(words.shape, bool)
        for shard, shared in overlaps:
            words[boxes.relative(shared, box)] = self._view(shard, shared)
            is_held[boxes.relative(shared, box)] = True
        return words, is_held

    def _sums(self, shards: np.ndarray, word: np.dtype) -> np.ndarray:
        layout = self.layout
        owners, firsts, sizes = cut_into_pieces(layout.sizes[shards], _WORDS_OF_A_JOB)
        pieces = shards[owners]
        by_piece = np.zeros((pieces.size, 2), np.uint32)

        def add_up(some: slice) -> None:
            loops.hashing.sum_words(
                self.addresses,
                layout.boxes,
                layout.frames,
                layout.leaf_boxes,
                layout.ranks,
                pieces[some],
                firsts[some],
                sizes[some],
                np.empty(0, word),
                by_piece[some],
            )

        assert self.addresses[shards].all()
        jobs = group_pieces(sizes, _WORDS_OF_A_JOB)
        pool.run_together([functools.partial(add_up, some) for some in jobs])
        sums = np.zeros((shards.size, 2), np.uint32)
        add_sums(sums, owners, by_piece)
        return sums

    def _view(self, shard: int, box: Box) -> np.ndarray:
        leaf, _, frame, _ = self.layout.shards[shard]
        interface = {
            "data": (int(self.addresses[shard]), True),  # It is read-only.
            "shape": boxes.shape_of(frame),
            "typestr": self.layout.word_dtypes[leaf].str,
            "version": 3,
        }
        words = np.asarray(_Borrowed(interface, self._owner))
        return words if box == frame else words[boxes.relative(box, frame)]

    def _arguments(self, table: Table) -> _TableArguments:
        assert self.addresses[table.shards].all()
        runs = (table.shards, table.starts, table.ends)
        return (self.addresses, self.layout.frame_sizes, *runs, table.indices, table.diffs)


class _Borrowed:
    """Memory that NumPy can view. The view keeps this object alive, and so the memory's owner."""

    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__ = interface
        self._owner = owner


def gains_of(table: Table, words: np.ndarray, layout: Layout) -> np.ndarray:
    """What each run of a table adds to its shard's sums. ``words`` are the new ones."""
    gains = np.empty((table.shards.size, 2), np.uint32)
    rows, columns = np.empty((2, _HASHED_AT_ONCE), np.uint32)
    loops.hashing.sum_changes(
        layout.frames,
        layout.leaf_boxes,
        layout.ranks,
        table.shards,
        table.starts,
        table.ends,
        table.indices,
        table.diffs,
        words,
        rows,
        columns,
        gains,
    )
    return gains


def cut_into_pieces(sizes: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cuts arrays into *pieces* of up to ``limit`` words: each one's array, first word and size."""
    counts = -(-sizes // limit)
    owners = np.repeat(np.arange(sizes.size), counts)
    pieces_before = np.cumsum(counts) - counts
    firsts = (np.arange(owners.size) - pieces_before[owners]) * limit
    return owners, firsts, np.minimum(sizes[owners] - firsts, limit)


def group_pieces(sizes: np.ndarray, words: int) -> list[slice]:
    """Runs of pieces with about so many ``words`` in each."""
    groups = (np.cumsum(sizes) - sizes) // words
    starts = np.flatnonzero(np.diff(groups, prepend=-1)).tolist()
    return list(map(slice, starts, [*starts[1:], sizes.size]))
