"""Tables as the padded arrays that a program takes.

No compiled shape may depend on how much changed. So a program has a fixed number of *slots* for
each shard of each leaf, and more changes take more *rounds*.
"""

from collections.abc import Iterator

import numpy as np

from jaxrefit.arrays.sharding import ShardedSpec
from jaxrefit.arrays.tree import Batch
from jaxrefit.core.boxes import aligned_empty
from jaxrefit.core.dtypes import Shape
from jaxrefit.wire import loops
from jaxrefit.wire.tables import Runs

_INDEX = np.dtype(np.uint32)


def round_rows(spec: ShardedSpec, num_leaves: int, slots: int) -> list[tuple[Shape, np.dtype]]:
    """The shapes and dtypes of one shard's indices and values in a round."""
    return [((num_leaves, slots), _INDEX), ((num_leaves, slots), spec.word_dtype)]


def has_changes(batch: Batch, shards: np.ndarray) -> bool:
    """Whether any of the rising ``shards`` is one of a batch's."""
    first, end = shards.searchsorted([batch.shards.start, batch.shards.stop])
    return bool(first < end)


def rounds_of(batch: Batch, runs: Runs, slots: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The indices and values ``[shards, leaves, slots]`` of a batch's runs, round by round.

    A slot that is not used has the value 0, and the index just past the end of the shard.
    """
    spec = batch.spec
    first_runs = runs.shards.searchsorted(np.arange(batch.shards.start, batch.shards.stop + 1))
    own = slice(first_runs[0], first_runs[-1])
    by_shard = np.bincount(runs.shards[own] - batch.shards.start, runs.counts[own], minlength=1)
    shape = (spec.shards, len(batch.indices), slots)
    for skipped in range(0, int(by_shard.max()), slots):
        indices = aligned_empty(shape, _INDEX)
        values = aligned_empty(shape, spec.word_dtype)
        loops.words.fill_round(
            first_runs,
            runs.counts,
            runs.index_addresses,
            runs.value_addresses,
            skipped,
            spec.shard_size,
            indices,
            values,
        )
        yield indices, values
