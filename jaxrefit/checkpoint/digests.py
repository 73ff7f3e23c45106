"""The digests of a checkpoint's arrays, as docs/format.md defines them."""

import functools
import os
from collections.abc import Mapping

import numpy as np

from jaxrefit.core import dtypes
from jaxrefit.core.boxes import Box
from jaxrefit.core.threads import in_parallel

MODULUS = 2**64
_MAX_SIDE = 2**16  # This bounds the cached weights.
_MAX_BLOCK = 2**24  # This bounds the scratch memory.
_THREADED_BYTES = 2**22


def shard_digests(
    arrays: Mapping[str, Mapping[Box, np.ndarray]],
    counts: Mapping[str, Mapping[Box, int]] | None = None,
) -> dict[str, int]:
    """For each key, the sum of its shards' digests, each taken once or ``counts`` times."""
    shards = [(key, box, data) for key, held in arrays.items() for box, data in held.items()]
    is_large = sum(data.nbytes for *_, data in shards) >= _THREADED_BYTES
    threads = min(len(shards), os.cpu_count() or 1, 16) if is_large else 1

    def digest_every(first: int) -> list[tuple[str, int]]:
        return [
            (key, box_digest(box, data) * (counts[key][box] if counts else 1))
            for key, box, data in shards[first::threads]
        ]

    tasks = [(0, functools.partial(digest_every, first)) for first in range(threads)]
    totals = dict.fromkeys(arrays, 0)
    for results in in_parallel(tasks, 0) if threads > 1 else [digest_every(0)]:
        for key, digest in results:
            totals[key] = (totals[key] + digest) % MODULUS
    return totals


def box_digest(box: Box, values: np.ndarray) -> int:
    """The share of an array's digest that ``values``, which lie at ``box``, make up.

    The digest is a weighted sum of words, so shards add up to the same on any mesh. It is computed
    on the host, where a checkpoint's bytes pass anyway: compiling ``jaxrefit.digest`` for each
    sharding would take as long as a whole load.
    """
    if not values.size:
        return 0
    starts = [r.start for r in box] or [0]
    starts[-1] *= dtypes.words_per_element(values.dtype)
    return _word_sum(dtypes.host_words(values), starts) % MODULUS


def _word_sum(words: np.ndarray, starts: list[int]) -> int:
    if words.size > _MAX_BLOCK or max(words.shape) > _MAX_SIDE:
        axis = int(np.argmax(words.shape))
        half = words.shape[axis] // 2
        first, second = np.split(words, [half], axis)
        later = [start + half * (a == axis) for a, start in enumerate(starts)]
        return _word_sum(first, starts) + _word_sum(second, later)
    for axis in reversed(range(words.ndim)):
        words = np.einsum("...i,i->...", words, _weights(axis, starts[axis], words.shape[-1]))
    return int(words)


@functools.lru_cache(maxsize=128)
def _weights(axis: int, start: int, length: int) -> np.ndarray:
    """SplitMix64 of each index, made odd, so that a change to one word always changes the sum."""
    x = np.arange(length, dtype=np.uint64) + np.uint64((axis << 56) + start + 1)
    x = x * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return (x ^ (x >> 31)) | 1
