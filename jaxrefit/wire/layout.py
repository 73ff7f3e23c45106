"""Which words of a tree one process holds, and in which arrays."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxrefit.core import boxes
from jaxrefit.core.boxes import LENGTH, Box
from jaxrefit.core.schema import Schema
from jaxrefit.wire.digest import add_sums


class Shard(NamedTuple):
    """A box of one leaf's words that this process holds. It is never empty.

    Attributes:
        leaf: The leaf's number in the schema.
        box: The words that it stands for.
        frame: The box of the array that it lies in, through which a table's indices count. On
            devices that is ``box``. A ``HostSubscriber`` may keep several shards in one array.
        factor: How often it counts towards the leaf's sums, modulo 2**32. See ``replica_factor``.
    """

    leaf: int
    box: Box
    frame: Box
    factor: int


def replica_factor(replica: int, replicas: int) -> int:
    """How often one of several copies of the same words counts towards the digest.

    The factors add up to 1, and no proper subset of them to 0 or 1. So the total is that of one
    copy if the copies are equal, and otherwise is no copy's.
    """
    return 2 * replicas - 1 if replica == 0 else 2**32 - 2


class Layout:
    """A process's shards, numbered, and the same facts in arrays for compiled loops.

    Attributes:
        boxes: Each shard's box, as ``core.boxes.as_array`` gives them.
        frames: Each shard's frame.
        leaf_boxes: The box of each shard's whole leaf.
        ranks: The axes that each shard uses in those three.
        sizes: The words in each shard's box.
        frame_sizes: The words in its frame.
        word_bytes: The size of its words.
        holders: The shards, sorted by leaf.
        first_holders: The first of each leaf's ``holders``, and then the end of the last.
        most_copies: The most shards that hold any one word.
        index_dtype: That of a table's indices.
    """

    def __init__(self, schema: Schema, shards: Sequence[Shard]) -> None:
        self.schema = schema
        self.shards = shards
        self.leaves = np.array([shard.leaf for shard in shards], np.int64)
        self.factors = np.array([shard.factor for shard in shards], np.uint32)
        self.word_dtypes = [leaf.word_dtype for leaf in schema.leaves]
        leaf_word_bytes = np.array([word.itemsize for word in self.word_dtypes], np.int64)
        self.word_bytes = leaf_word_bytes[self.leaves]

        self.ranks = np.array([max(len(shard.box), 2) for shard in shards], np.int64)
        self.axes = max([2, *(len(leaf.shape) for leaf in schema.leaves)])
        leaf_boxes = [boxes.whole(leaf.word_shape) for leaf in schema.leaves]
        self.boxes = self._as_array([shard.box for shard in shards])
        self.frames = self._as_array([shard.frame for shard in shards])
        self.leaf_boxes = self._as_array([leaf_boxes[shard.leaf] for shard in shards])
        self.sizes = self.boxes[:, LENGTH].prod(axis=1)
        self.frame_sizes = self.frames[:, LENGTH].prod(axis=1)
        self.nbytes = int(self.sizes @ self.word_bytes)
        is_narrow = self.frame_sizes.max(initial=0) <= 2**32
        self.index_dtype = np.dtype(np.uint32 if is_narrow else np.int64)

        self.holders = np.argsort(self.leaves, kind="stable")
        self.first_holders = self.leaves[self.holders].searchsorted(
            np.arange(len(schema.leaves) + 1)
        )
        self._by_leaf: list[list[int]] = [[] for _ in schema.leaves]
        for number, shard in enumerate(shards):
            self._by_leaf[shard.leaf].append(number)
        patterns = {tuple(shards[n].box for n in numbers) for numbers in self._by_leaf}
        self.most_copies = max(map(_most_copies, patterns), default=0)

    @functools.cached_property
    def frames_by_leaf(self) -> dict[int, frozenset[Box]]:
        """The boxes that this process holds of each leaf."""
        frames = {}
        for leaf, numbers in enumerate(self._by_leaf):
            frames[leaf] = frozenset(self.shards[number].frame for number in numbers)
        return frames

    def shards_of(self, leaf: int) -> Sequence[int]:
        return self._by_leaf[leaf]

    def overlaps(self, leaf: int, box: Box) -> Iterator[tuple[int, Box]]:
        """Each shard of a leaf that has some words of a box, and the box that they share."""
        for number in self._by_leaf[leaf]:
            own = self.shards[number].box
            shared = own if own == box else boxes.intersection(own, box)
            if all(shared):
                yield number, shared

    def leaf_sums(self, sums: np.ndarray) -> np.ndarray:
        """This process's part of each leaf's sums, from those of its shards."""
        totals = np.zeros((len(self.schema.leaves), 2), np.uint32)
        add_sums(totals, self.leaves, sums * self.factors[:, None])
        return totals

    def _as_array(self, some: Sequence[Box]) -> np.ndarray:
        # Most leaves of a model share their shape with many others.
        numbers: dict[Box, int] = {}
        order = [numbers.setdefault(box, len(numbers)) for box in some]
        corners = [(boxes.start_of(box), boxes.shape_of(box)) for box in numbers]
        return boxes.as_array(corners, self.axes)[order]


def _most_copies(own: tuple[Box, ...]) -> int:
    """At least the most of some boxes that share any one index."""
    if len(own) < 2:
        return len(own)
    starts = np.array([boxes.start_of(box) for box in own])
    stops = starts + np.array([boxes.shape_of(box) for box in own])
    most = 0
    for start, stop in zip(starts, stops, strict=True):
        meets = ((starts < stop) & (start < stops)).all(axis=1)
        most = max(most, int(meets.sum()))
    return most
