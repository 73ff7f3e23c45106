"""Other ways to send new weights. Each takes bf16 that is on the host, and returns its bytes."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import zstandard

from jaxrefit.delta import DeltaCompressionTracker

Snapshot = dict[str, np.ndarray]


def numpy_host(old: Snapshot, new: Snapshot) -> int:
    """Gaps and XORs of the changed values, under zstd. It verifies and stores nothing."""
    gaps, values = _gaps_and_xors(old, new)
    return len(_compress([*gaps.values(), *values.values()]))


def numpy_host_receiver(old: Snapshot, new: Snapshot) -> Callable[[], int]:
    """A call that applies ``numpy_host``'s bytes in place. Applying them again undoes them."""
    gaps, values = _gaps_and_xors(old, new)
    arrays = [*gaps.values(), *values.values()]
    data = _compress(arrays)
    held = {name: words(old[name]).copy() for name in gaps}

    def apply() -> int:
        content = zstandard.decompress(data)
        received = []
        offset = 0
        for like in arrays:
            received.append(np.frombuffer(content, like.dtype, like.size, offset))
            offset += like.nbytes
        for n, tensor in enumerate(held.values()):
            positions = np.cumsum(received[n] + np.int64(1)) - 1
            tensor[positions] ^= received[len(held) + n]
        return len(data)

    return _checked(apply, held, new)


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


def dense_xor_receiver(old: Snapshot, new: Snapshot) -> Callable[[], int]:
    """A call that applies ``dense_xor``'s bytes in place."""
    frames = {name: _compress([words(old[name]) ^ words(new[name])]) for name in old}
    held = {name: words(old[name]).copy() for name in old}

    def apply() -> int:
        for name, frame in frames.items():
            held[name] ^= np.frombuffer(zstandard.decompress(frame), np.uint16)
        return sum(map(len, frames.values()))

    return _checked(apply, held, new)


def dense_file_receiver(weights: Snapshot, file: Path) -> Callable[[], int]:
    """A call that reads ``dense_file``'s tensors, which the system has cached, over its own."""
    size = dense_file(weights, file)
    held = {name: np.zeros_like(words(tensor)) for name, tensor in weights.items()}

    def apply() -> int:
        with safetensors.safe_open(file, "numpy") as tensors:
            for name, tensor in held.items():
                tensor[...] = words(tensors.get_tensor(name))
        return size

    return _checked(apply, held, weights)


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
        return len(_compress([locations, *values]))


def words(tensor: Any) -> np.ndarray:
    return tensor.view(np.uint16).reshape(-1)


def _gaps_and_xors(old: Snapshot, new: Snapshot) -> tuple[Snapshot, Snapshot]:
    gaps = {}
    values = {}
    for name in old:
        before = words(old[name])
        after = words(new[name])
        positions = np.flatnonzero(before != after)
        if positions.size:
            skipped = np.diff(positions, prepend=-1) - 1
            gaps[name] = skipped.astype(np.uint16 if skipped.max() < 2**16 else np.uint32)
            values[name] = before[positions] ^ after[positions]
    return gaps, values


def _checked(apply: Callable[[], int], held: Snapshot, new: Snapshot) -> Callable[[], int]:
    apply()
    if not all(np.array_equal(tensor, words(new[name])) for name, tensor in held.items()):
        raise SystemExit("A peer's receiver does not have the trainer's bits.")
    return apply


def _compress(arrays: list[np.ndarray]) -> bytes:
    return zstandard.ZstdCompressor(level=1).compress(b"".join(x.data for x in arrays))
