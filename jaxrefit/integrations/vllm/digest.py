"""A digest of a tensor's bytes that is computed where the tensor lies, at the speed of its memory.

The bytes are cut into rows of 4,096 signed 32-bit words, and the last row is filled with zeros. A
row's sum is that of each word times its column's random key, modulo 2**64. The digest is a hash of
those sums, so a 2,048th of the bytes leaves a device. A change to one word of a row always changes
its sum, and any other change to the row leaves it the same once in about 2**31 times.
"""

from collections.abc import Sequence

import numpy as np
import torch
import xxhash

from jaxrefit.wire.loops.compiling import Loop, Output

_ROW_WORDS = 4096
_ROW_BYTES = 4 * _ROW_WORDS
_BATCH_BYTES = 2**25  # A device needs five times this for a batch.
_KEYS = np.random.default_rng(0).integers(-(2**31), 2**31, _ROW_WORDS, np.int32) | 1


def digests(tensors: Sequence[torch.Tensor]) -> list[int]:
    """The digest of each tensor's elements in row-major order."""
    on_device = iter(device_digests([x for x in tensors if not x.is_cpu]))
    return [host_digest(_bytes_of(x).numpy()) if x.is_cpu else next(on_device) for x in tensors]


def host_digest(data: np.ndarray) -> int:
    """The digest of contiguous bytes in host memory. It runs without the GIL."""
    if data.size % 4 or data.ctypes.data % 4:
        data = np.pad(data, (0, -data.size % 4))
    sums = np.empty(_rows_in(data.size), np.int64)
    _sum_rows(data.view(np.int32), _KEYS, sums)
    return xxhash.xxh3_64_intdigest(sums.data)


def device_digests(tensors: Sequence[torch.Tensor]) -> list[int]:
    """The digests of tensors on one device. Small ones share a batch, to launch few kernels."""
    if not tensors:
        return []
    keys = torch.from_numpy(_KEYS).to(tensors[0].device, torch.int64)
    zeros = torch.zeros(_ROW_BYTES, dtype=torch.uint8, device=keys.device)
    sums = []
    batch = [zeros[:0]]
    batch_bytes = 0

    def sum_batch() -> torch.Tensor:
        words = torch.cat(batch).view(torch.int32).view(batch_bytes // _ROW_BYTES, _ROW_WORDS)
        return (words * keys).sum(dim=1)

    for tensor in tensors:
        for piece in _bytes_of(tensor).split(_BATCH_BYTES):
            padding = zeros[: -len(piece) % _ROW_BYTES]
            if batch_bytes + len(piece) > _BATCH_BYTES:
                sums.append(sum_batch())
                batch = []
                batch_bytes = 0
            batch += [piece, padding]
            batch_bytes += len(piece) + len(padding)
    sums.append(sum_batch())

    rows = [_rows_in(tensor.nbytes) for tensor in tensors]
    by_tensor = torch.cat(sums).cpu().split(rows)
    return [xxhash.xxh3_64_intdigest(own.numpy().data) for own in by_tensor]


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.numel():  # Its strides may be any, which `view` refuses.
        return torch.empty(0, dtype=torch.uint8, device=tensor.device)
    flat = tensor.detach().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8)


def _rows_in(nbytes: int) -> int:
    return -(-nbytes // _ROW_BYTES)


@Loop
def _sum_rows(words: np.ndarray, keys: np.ndarray, sums: Output) -> None:
    for row in range(sums.size):
        start = row * keys.size
        total = np.int64(0)
        for column in range(min(keys.size, words.size - start)):
            word = words[np.uint64(start + column)]
            total += np.int64(word) * np.int64(keys[np.uint64(column)])
        sums[row] = total
