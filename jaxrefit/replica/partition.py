"""Who holds which box of a leaf. All the boxes here count words, and not elements.

The edges of everyone's boxes cut a leaf into a grid of *blocks*, each with one set of holders.
"""

import functools
import itertools
import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxrefit.core import boxes
from jaxrefit.core.boxes import Box
from jaxrefit.core.schema import Schema
from jaxrefit.wire.layout import Layout, Shard, replica_factor

Edges = tuple[tuple[int, ...], ...]  # Where each axis is cut, with both of its ends.
Wanted = Mapping[int, Sequence[Box]]  # The boxes that one process holds of each leaf, by number.


class Holding(NamedTuple):
    """An array that a process keeps of one box."""

    process: int
    box: Box


@dataclass(frozen=True)
class Grid:
    """The blocks of one leaf in row-major order, each with the rising processes that hold it."""

    edges: Edges
    holders: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, whole: Box, holdings: tuple[Holding, ...]) -> "Grid":
        edges, blocks = _cut(whole, holdings)
        holders = [{holding.process for holding in held_by} for _, held_by in blocks]
        return cls(edges, tuple(tuple(sorted(processes)) for processes in holders))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(edges) - 1 for edges in self.edges)


class Partition:
    """What process ``me`` holds, given the boxes that every process wants.

    A block that nobody wants is still part of the digest, so it goes to one of the processes.

    Attributes:
        frames: The leaf and the box of each array that this process keeps.
        layout: A shard for each block in each of those arrays.
    """

    def __init__(self, schema: Schema, wanted: Sequence[Wanted], me: int) -> None:
        self._schema = schema
        self._spare_words = [0] * len(wanted)
        self._holdings: list[tuple[Holding, ...]] = []
        self.frames: list[tuple[int, Box]] = []
        shards = []
        for leaf, info in enumerate(schema.leaves):
            whole = boxes.whole(info.word_shape)
            holdings = self._cover(whole, [by_leaf.get(leaf, ()) for by_leaf in wanted])
            self._holdings.append(holdings)
            self.frames += [(leaf, box) for process, box in holdings if process == me]
            for block, held_by in _cut(whole, holdings)[1]:
                for replica, (process, frame) in enumerate(held_by):
                    if process == me:
                        factor = replica_factor(replica, len(held_by))
                        shards.append(Shard(leaf, block, frame, factor))
        self.layout = Layout(schema, shards)

    def grid(self, leaf: int) -> Grid | None:
        """See ``Shards.grid``."""
        if len(self._spare_words) == 1:
            return None
        return Grid.of(boxes.whole(self._schema.leaves[leaf].word_shape), self._holdings[leaf])

    def _cover(self, whole: Box, asked: Sequence[Sequence[Box]]) -> tuple[Holding, ...]:
        """What each process asks for, and then each other block for the least burdened process."""
        holdings = []
        for process, own in enumerate(asked):
            holdings += [Holding(process, box) for box in dict.fromkeys(own)]
        for block, held_by in _cut(whole, tuple(holdings))[1]:
            if not held_by:
                keeper = self._spare_words.index(min(self._spare_words))
                self._spare_words[keeper] += math.prod(boxes.shape_of(block))
                holdings.append(Holding(keeper, block))
        return tuple(holdings)


@functools.lru_cache(maxsize=256)  # Most leaves of a model are cut as many others are.
def _cut(
    whole: Box, holdings: tuple[Holding, ...]
) -> tuple[Edges, list[tuple[Box, list[Holding]]]]:
    """A leaf's edges, and each of its blocks with the holdings that it lies in."""
    edges = []
    for spans in zip(whole, *(holding.box for holding in holdings), strict=True):
        cuts = {edge for span in spans for edge in (span.start, span.stop)}
        edges.append(tuple(sorted(cuts)))
    held_by: dict[Box, list[Holding]] = {block: [] for block in _blocks_in(edges, whole)}
    for holding in holdings:
        for block in _blocks_in(edges, holding.box):
            held_by[block].append(holding)
    return tuple(edges), list(held_by.items())


def _blocks_in(edges: Sequence[tuple[int, ...]], box: Box) -> Iterator[Box]:
    """The blocks of a box that ends on ``edges``, in row-major order."""
    spans = []
    for cuts, axis in zip(edges, box, strict=True):
        inside = cuts[bisect_left(cuts, axis.start) : bisect_left(cuts, axis.stop) + 1]
        spans.append([range(start, stop) for start, stop in itertools.pairwise(inside)])
    return itertools.product(*spans)
