"""From the ranks of a ``compact`` tile to positions."""

import numpy as np

from jaxrefit.wire import loops
from jaxrefit.wire.compact.base import Order
from jaxrefit.wire.compact.ranks import Ranked, malformed
from jaxrefit.wire.fast import Changes
from jaxrefit.wire.tiles import PLACE_BITS, Region

MISFIT = "its ranks do not fit the exponents of these weights"


def expand(ranked: Ranked, region: Region, dtype: np.dtype, keys: np.ndarray) -> Changes:
    """The changes that a ``fast`` tile would hold, given the rising ``keys`` of the candidates.

    A change whose rank is negative is left out.

    Raises:
        CorruptError: If the ranks do not fit the candidates.
    """
    class_starts = np.arange(ranked.counts.size, dtype=np.uint32) << PLACE_BITS
    order = Order.of(region, dtype).as_array()
    tags = np.empty_like(ranked.ranks)
    count = loops.ranks.locate_ranks(
        keys, keys.searchsorted(class_starts), ranked.counts, ranked.ranks, order, tags
    )
    if count < 0:
        raise malformed(MISFIT)
    tags = tags[:count]
    tags.sort()

    positions = np.empty(count * ranked.diffs.shape[1], np.int64)
    diffs = np.empty(positions.size, ranked.diffs.dtype)
    if not loops.ranks.untag_changes(tags, ranked.diffs, positions, diffs):
        raise malformed("it changes an element twice")
    return Changes.of_one_tile(region, positions, diffs)
