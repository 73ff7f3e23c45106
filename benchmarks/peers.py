"""Other ways to send new weights. Each works on bf16 that is already on the host."""

from typing import Any

import numpy as np
import zstandard

Snapshot = dict[str, np.ndarray]


def numpy_host(old: Snapshot, new: Snapshot) -> bytes:
    """Gaps and XORs of the changed values, under zstd. It verifies and stores nothing."""
    gaps, values = [], []
    for name in old:
        before, after = _bits(old[name]), _bits(new[name])
        positions = np.flatnonzero(before != after)
        if positions.size:
            skipped = np.diff(positions, prepend=-1) - 1
            gaps.append(skipped.astype(np.uint16 if skipped.max() < 2**16 else np.uint32))
            values.append(before[positions] ^ after[positions])
    return zstandard.ZstdCompressor(level=1).compress(b"".join(x.data for x in gaps + values))


def dense_xor(old: Snapshot, new: Snapshot) -> list[bytes]:
    """Each tensor's XOR with its old bits, under zstd."""
    compressor = zstandard.ZstdCompressor(level=1)
    return [compressor.compress((_bits(old[name]) ^ _bits(new[name])).data) for name in old]


def _bits(tensor: Any) -> np.ndarray:
    return tensor.view(np.uint16).reshape(-1)
