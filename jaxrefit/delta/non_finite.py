"""Counting the NaN and infinite elements among words that are on the host anyway."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from jaxrefit.arrays.host_views import LeafShards
from jaxrefit.core import dtypes, pool
from jaxrefit.core.finite import can_be_non_finite, non_finite_flags, rule_of
from jaxrefit.wire import loops
from jaxrefit.wire.tables import Table

_WORDS_AT_ONCE = 2**18  # The temporaries of so many stay in a core's cache.


def count_in_leaves(leaves: Mapping[int, LeafShards], dtype: np.dtype) -> dict[int, int]:
    """The count in each of some whole leaves."""
    if not can_be_non_finite(dtype):
        return dict.fromkeys(leaves, 0)
    jobs = [functools.partial(_count, shards, dtype) for shards in leaves.values()]
    return dict(zip(leaves, pool.run_together(jobs), strict=True))


def rise_by_run(table: Table, words: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """What each run of a table adds to the count. ``words`` are the new ones."""
    rises = np.zeros_like(table.shards)
    rule = rule_of(dtype)
    if rule is not None:
        width = dtypes.words_per_element(dtype)
        loops.words.count_rises(table.starts, table.ends, table.diffs, words, *rule, width, rises)
    return rises


def _count(shards: Sequence[np.ndarray], dtype: np.dtype) -> int:
    count = 0
    for shard in shards:
        words = shard.reshape(-1)
        for start in range(0, words.size, _WORDS_AT_ONCE):
            flags = non_finite_flags(words[start : start + _WORDS_AT_ONCE], dtype)
            count += int(np.count_nonzero(flags))
    return count
