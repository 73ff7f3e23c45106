"""Other ways to send new weights. Each takes bf16 that is on the host, and returns its bytes."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import zstandard

from jaxrefit.delta import DeltaCompressionTracker

Snapshot = dict[str, np.ndarray]


def numpy_host(old: Snapshot, new: Snapshot) -> int:
    """Gaps and XORs of the changed values, under zstd. It verifies and stores nothing."""
    gaps, values = [], []
    for name in old:
        before, after = words(old[name]), words(new[name])
        positions = np.flatnonzero(before != after)
        if positions.size:
            skipped = np.diff(positions, prepend=-1) - 1
            gaps.append(skipped.astype(np.uint16 if skipped.max() < 2**16 else np.uint32))
            values.append(before[positions] ^ after[positions])
    return _compressed(gaps + values)


def index_and_value(old: Snapshot, new: Snapshot) -> int:
    """An int32 position and the new value for each change, as vLLM, TRL and verl take them."""
    size = 0
    for name in old:
        after = words(new[name])
        positions = np.flatnonzero(words(old[name]) != after)
        size += positions.astype(np.int32).nbytes + after[positions].nbytes
    return size


def dense_xor(old: Snapshot, new: Snapshot) -> int:
    """Each tensor's XOR with its old bits, under zstd, as slime sends it."""
    compressor = zstandard.ZstdCompressor(level=1)
    return sum(len(compressor.compress((words(old[k]) ^ words(new[k])).data)) for k in old)


def dense_file(weights: Snapshot, file: Path) -> int:
    """Writes all the weights durably."""
    safetensors.numpy.save_file(weights, file)
    with file.open("rb") as handle:
        os.fsync(handle.fileno())
    return file.stat().st_size


class Tracker:
    """NeMo RL's steps, on jaxrefit's version of its tracker: the original is not on PyPI."""

    def __init__(self, old: Snapshot) -> None:
        self._tracker = DeltaCompressionTracker(baseline="host")
        self._tracker.snapshot_baseline(old.items())

    def __call__(self, new: Snapshot) -> int:
        (locations, values, _), _, _ = self._tracker.prepare_sparse_delta_payload(new.items())
        self._tracker.on_sync_failed()
        return _compressed([locations, *values])


def words(tensor: Any) -> np.ndarray:
    return tensor.view(np.uint16).reshape(-1)


def _compressed(arrays: list[np.ndarray]) -> int:
    return len(zstandard.ZstdCompressor(level=1).compress(b"".join(x.data for x in arrays)))
