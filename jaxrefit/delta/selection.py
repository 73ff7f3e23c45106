"""What comparing two states of a tree gives, on any platform."""

from typing import NamedTuple

import numpy as np

from jaxrefit.arrays.tree import Bundle
from jaxrefit.wire.tables import Table


class Selected(NamedTuple):
    """Some changes to the same shard of each of a bundle's leaves.

    Attributes:
        shard: Which of the spec's shards that is.
        changes: How many the table holds.
        compared: About how many words were compared to find them.
    """

    bundle: Bundle
    shard: int
    table: Table
    changes: int
    compared: float


class Findings:
    """What is known of each of a layout's shards. The functions that select fill it in.

    Attributes:
        counts: The words that differ.
        listed: How many of those are in tables.
        gains: What the listed changes add to the digest's sums.
        rises: What they add to the number of NaN and infinite elements.
        new_sums: The sums of the new words, read in full, where ``has_new_sums``.
        is_miscounted: Whether some masters could not be cast in passing. Its count is an estimate.
    """

    def __init__(self, num_shards: int) -> None:
        self.counts = np.zeros(num_shards, np.int64)
        self.listed = np.zeros(num_shards, np.int64)
        self.gains = np.zeros((num_shards, 2), np.uint32)
        self.rises = np.zeros(num_shards, np.int64)
        self.new_sums = np.zeros((num_shards, 2), np.uint32)
        self.has_new_sums = np.zeros(num_shards, bool)
        self.is_miscounted = np.zeros(num_shards, bool)

    def clear(self, shards: slice) -> None:
        """Forgets the changes to some shards, which are about to be compared again."""
        for array in (self.counts, self.listed, self.gains, self.rises, self.is_miscounted):
            array[shards] = 0
