"""Leaves in batches: few compiled programs, each with a bounded need for memory."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from jaxrefit.core.sharding import Layout

T = TypeVar("T")

# A program is unrolled over its leaves, so these bound its compile time. The second is for a layout
# of thousands of leaves, where the fixed cost of each call would be most of the work.
_MAX_LEAVES, _MAX_LEAVES_OF_MANY = 32, 80


@dataclass(frozen=True)
class Batch:
    """Leaves of one layout that go through a program together.

    ``budget`` is the scratch memory, in bytes, that the program should stay within.
    """

    layout: Layout
    indices: tuple[int, ...]
    budget: int

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes * len(self.indices)

    def pick(self, items: Sequence[T]) -> list[T]:
        return [items[i] for i in self.indices]


def scratch_bytes(layouts: Sequence[Layout]) -> int:
    """The unit of scratch memory for a tree: a sixteenth of it, between 1 MiB and 1 GiB."""
    return min(max(sum(layout.nbytes for layout in layouts) // 16, 2**20), 2**30)


def make_batches(layouts: Sequence[Layout]) -> list[Batch]:
    """Batches every leaf that has elements, up to two units of scratch memory at a time.

    Batches of one layout are adjacent.
    """
    groups = defaultdict(list)
    for index, layout in enumerate(layouts):
        if layout.nbytes:
            groups[layout].append(index)
    budget = scratch_bytes(layouts)
    batches = []
    for layout, indices in groups.items():
        most = min(max(len(indices) // 100, _MAX_LEAVES), _MAX_LEAVES_OF_MANY)
        size = _batch_size(len(indices), min(max(2 * budget // layout.nbytes, 1), most))
        for start in range(0, len(indices), size):
            batches.append(Batch(layout, tuple(indices[start : start + size]), budget))
    return batches


def _batch_size(count: int, limit: int) -> int:
    """Prefers a size that divides ``count``, since a remainder is one more set of programs."""
    for size in range(limit, limit // 2, -1):
        if count % size == 0:
            return size
    return math.ceil(count / math.ceil(count / limit))
