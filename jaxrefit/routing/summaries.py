"""What a record says of an array: hashes, previews, and digests that add up across shards.

Everything here is fixed by the trace's version.
"""

import base64
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrefit.routing.rows import first_index, is_dummy, is_fallback, row_faults

_PREVIEW = 16


def tensor_summary(array: np.ndarray) -> dict[str, Any]:
    return {
        "shape": list(array.shape),
        "dtype": str(array.dtype),
        "sha256": _sha256(array),
        "preview": array.flat[:_PREVIEW].tolist(),
    }


def sample_summary(sample: np.ndarray, mask: np.ndarray, *, preview: bool) -> dict[str, Any]:
    """Of one sample (S, ...), less its padding."""
    valid = sample[mask]
    return {
        "full_shape": list(sample.shape),
        "valid_shape": list(valid.shape),
        "dtype": str(sample.dtype),
        "valid_sha256": _sha256(valid),
        "valid_preview": valid.flat[: _PREVIEW * preview].tolist(),
    }


def route_fields(routes: np.ndarray) -> dict[str, Any]:
    """What the checker needs to know of one sample's valid routes (n, L, K)."""
    digests = _row_digests(routes, np.arange(len(routes))[:, None]).T
    dummy = np.asarray(is_dummy(routes).all(axis=-1))
    inner = dummy & np.logical_or.accumulate(~dummy[::-1])[::-1]
    zero = np.asarray((routes == 0).all(axis=-1))
    bad = np.logical_or.reduce(list(row_faults(routes, None).values())) & ~zero
    zero[-1:] &= routes.shape[-1] > 1  # For K = 1, that is the last token's dummy.
    return {
        "layer_digests": [_total(layer) for layer in digests],
        "layer_marks": [_marks(layer) for layer in digests],
        "fallback_rows": int(is_fallback(routes[:-1]).sum()),
        "zero_rows": int(zero.sum()),
        "first_zero_row": list(first_index(zero)) if zero.any() else None,
        "first_bad_row": list(first_index(bad)) if bad.any() else None,
        "inner_dummy_tokens": int(inner.sum()),
        "first_inner_dummy": int(inner.argmax()) if inner.any() else None,
        "max_expert": int(routes.max()) if routes.size else -1,
    }


def sample_entries(rows: np.ndarray, identity: np.ndarray, keys: Sequence[str]) -> dict[str, Any]:
    """For each key, the count, digest and positions of its valid rows among ``rows`` (N, K)."""
    valid = np.flatnonzero(identity[:, 2])
    valid = valid[np.lexsort((identity[valid, 1], identity[valid, 0]))]
    samples, positions = identity[valid, 0], identity[valid, 1].astype(np.int64)
    digests = _row_digests(rows[valid], positions)
    bounds = np.searchsorted(samples, np.arange(len(keys) + 1))
    # A batch may be filled up with copies of a sample, which count once.
    copies: dict[str, dict[str, np.ndarray]] = {}
    for key, start, stop in zip(keys, bounds, bounds[1:], strict=False):
        if stop > start:
            copies.setdefault(key, {})[_total(digests[start:stop])] = np.arange(start, stop)
    entries = {}
    for key, distinct in copies.items():
        at = np.concatenate(list(distinct.values()))
        entries[key] = {
            "rows": len(at),
            "digest": _total(digests[at]),
            "spans": _spans(positions[at]),
            "marks": _marks(digests[at]),
        }
    return entries


def read_marks(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text, validate=True), "<u2")


def _sha256(array: np.ndarray) -> str:
    return hashlib.sha256(array.astype("<i4").tobytes()).hexdigest()


def _row_digests(routes: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """A uint64 for each row of ``routes`` (..., K), at positions that broadcast to the rows."""
    slots = np.arange(routes.shape[-1], dtype=np.uint64)
    places = _mix(positions.astype(np.uint64)[..., None] << np.uint64(32) | slots)
    return _mix(places ^ routes.astype(np.uint32)).sum(axis=-1, dtype=np.uint64)


def _mix(x: np.ndarray) -> np.ndarray:
    """One step of SplitMix64."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def _total(digests: np.ndarray) -> str:
    return f"{int(digests.sum(dtype=np.uint64)):016x}"


def _marks(digests: np.ndarray) -> str:
    """16 bits of each row's digest: too few to prove a match, enough to find a difference."""
    return base64.b64encode((digests >> np.uint64(48)).astype("<u2").tobytes()).decode()


def _spans(positions: np.ndarray) -> list[list[int]]:
    runs = np.split(positions, np.flatnonzero(np.diff(positions) != 1) + 1)
    return [[int(run[0]), int(run[-1]) + 1] for run in runs]
