"""Expands a ``compact`` tile in a process that may hold only a part of its region.

A rank counts the candidates of a whole region. If other processes hold some of the region, its
order is cut into *segments* that each have one set of holders, and the processes tell each other
how many candidates of each class lie in each segment.
"""

import base64
import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash
import zstandard

from jaxrefit.core.dtypes import words_per_element
from jaxrefit.replica.partition import Grid
from jaxrefit.replica.shards import Shards
from jaxrefit.wire.compact.base import Base, Order
from jaxrefit.wire.compact.decoding import MISFIT, expand
from jaxrefit.wire.compact.ranks import Ranked, exponents_of, malformed
from jaxrefit.wire.fast import Changes
from jaxrefit.wire.tiles import PLACE_BITS, Tile

# For the name of each tile that processes share, its candidates by class and segment, as text.
ClassCounts = dict[str, str]


class _Segments(NamedTuple):
    """Where each starts in the order, whether it lies here, and whether it is ours to count."""

    starts: np.ndarray
    is_held: np.ndarray
    is_counted: np.ndarray


class CompactTile:
    """A ``compact`` tile of which process ``me`` holds at least some words."""

    def __init__(self, tile: Tile, shards: Shards, me: int) -> None:
        self.tile = tile
        self._shards = shards
        self._dtype = shards.layout.schema.leaves[tile.region.leaves[0]].dtype
        self._segments = self._find_segments(me)

    @property
    def is_shared(self) -> bool:
        """Whether it needs the counts of other processes, which then need this one's too."""
        return self._segments is not None

    @property
    def name(self) -> str:
        """It is the same in every process."""
        return xxhash.xxh3_64_hexdigest(f"{self.tile.checksum} {self.tile.region}".encode())

    def own_counts(self) -> str:
        """This process's entry in the ``ClassCounts``."""
        assert self._segments is not None
        exponents = exponents_of(self.tile, self._dtype)
        counts = _count(self._keys(exponents), self._segments, len(exponents))
        return _to_text(counts * self._segments.is_counted)

    def expand(self, totals: ClassCounts) -> Changes:
        """At least those of its changes that lie here."""
        ranked = Ranked.from_tile(self.tile, self._dtype)
        keys = self._keys(ranked.exponents)
        if self._segments is not None:
            own = _count(keys, self._segments, len(ranked.exponents))
            total = _from_text(totals[self.name]).reshape(own.shape)
            ranked = _among_own_candidates(ranked, own, total, self._segments.is_held)
        return expand(ranked, self.tile.region, self._dtype, keys)

    def _keys(self, exponents: range) -> np.ndarray:
        return Base(self.tile.region, self._dtype, self._shards.read_box).candidate_keys(exponents)

    def _find_segments(self, me: int) -> _Segments | None:
        order = Order.of(self.tile.region, self._dtype)
        starts = []
        holders: list[tuple[int, ...]] = []
        for place, leaf in enumerate(self.tile.region.leaves):
            grid = self._shards.grid(leaf)
            if grid is None:
                return None
            own_starts, own_holders = cut_order(order, grid, words_per_element(self._dtype))
            starts.append(own_starts + place * order.volume)
            holders += own_holders
        if len(set(holders)) == 1 or not exponents_of(self.tile, self._dtype):
            return None
        is_held = np.array([me in processes for processes in holders])
        is_counted = np.array([me == processes[0] for processes in holders])
        return _Segments(np.concatenate(starts), is_held, is_counted)


def add_class_counts(shares: Sequence[ClassCounts]) -> ClassCounts:
    """Joins every process's counts."""
    totals: dict[str, np.ndarray] = {}
    for share in shares:
        for name, text in share.items():
            totals[name] = totals.get(name, 0) + _from_text(text)
    return {name: _to_text(counts) for name, counts in totals.items()}


def _among_own_candidates(
    ranked: Ranked, own: np.ndarray, total: np.ndarray, is_held: np.ndarray
) -> Ranked:
    """The same changes, with ranks that count only this process's candidates, or else are -1.

    ``own`` and ``total`` are the candidates ``[classes, segments]`` here and in all the processes.
    """
    if (own != total * is_held).any():
        raise malformed(MISFIT)
    ends = total.cumsum(axis=1, dtype=np.int64)
    elsewhere = ends - own.cumsum(axis=1)  # Up to the end of each segment.
    ranks = ranked.ranks.copy()
    by_class = np.split(ranks, ranked.counts.cumsum()[:-1])
    for kind, class_ranks in enumerate(by_class[:-1]):
        segments = ends[kind].searchsorted(class_ranks, "right")
        if (segments == is_held.size).any():
            raise malformed(MISFIT)
        class_ranks -= elsewhere[kind, segments]
        class_ranks[~is_held[segments]] = -1
    return dataclasses.replace(ranked, ranks=ranks)


@functools.lru_cache(maxsize=256)
def cut_order(order: Order, grid: Grid, width: int) -> tuple[np.ndarray, list[tuple[int, ...]]]:
    """The start of each segment of one leaf's box, and its holders.

    ``width`` is the words of an element.
    """
    # A segment can begin only where a row enters a strip, or enters a block of the grid.
    columns = order.shape[-1]
    cuts = np.array(grid.edges[-1]) // width - order.start[-1]
    strips = np.arange(0, columns, columns // order.strips)
    entries = np.union1d(strips, cuts[(cuts > 0) & (cuts < columns)])
    places = order.places((np.arange(order.rows)[:, None] * columns + entries).reshape(-1))

    # Each of those places lies in one block, whose set of holders is given a number.
    blocks = []
    for edges, start, length in zip(grid.edges[:-1], order.start, order.shape, strict=False):
        blocks.append(np.searchsorted(edges, np.arange(start, start + length), "right") - 1)
    blocks.append(cuts.searchsorted(entries, "right") - 1)
    sets = sorted(set(grid.holders))
    numbers = {holders: number for number, holders in enumerate(sets)}
    by_block = np.reshape([numbers[holders] for holders in grid.holders], grid.shape)
    owners = by_block[np.ix_(*blocks)].reshape(-1)

    rising = np.argsort(places)
    firsts = rising[np.diff(owners[rising], prepend=-1) != 0]
    return places[firsts].astype(np.uint32), [sets[number] for number in owners[firsts].tolist()]


def _count(keys: np.ndarray, segments: _Segments, classes: int) -> np.ndarray:
    """The keys of each class in each segment: ``[classes, segments]``."""
    firsts = (np.arange(classes, dtype=np.uint32)[:, None] << PLACE_BITS) + segments.starts
    edges = keys.searchsorted(firsts.reshape(-1))
    return np.diff(edges, append=keys.size).reshape(firsts.shape)


def _to_text(counts: np.ndarray) -> str:
    return base64.b64encode(zstandard.compress(counts.astype("<u4").tobytes(), 1)).decode()


def _from_text(text: str) -> np.ndarray:
    return np.frombuffer(zstandard.decompress(base64.b64decode(text)), "<u4")
