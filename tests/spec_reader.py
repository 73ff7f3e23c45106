"""A reader written from docs/format.md alone. It shares no code with jaxrefit."""

import json

import ml_dtypes
import numpy as np
import safetensors.numpy
import xxhash
import zstandard

MASK = 2**32 - 1


def open_container(data, kind):
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    assert header["__metadata__"] == {"format": f"jaxrefit.{kind}/1"}
    tensors = safetensors.numpy.load(data)
    assert tensors["checksum"].tobytes() == xxhash.xxh3_128_digest(data[:-16])
    return json.loads(zstandard.decompress(tensors["index"].tobytes())), tensors["data"].tobytes()


def blank(leaves):
    return [np.zeros(shape, getattr(ml_dtypes, dtype, dtype)) for _, shape, dtype in leaves]


def words(array):
    return np.atleast_1d(array).view(f"<u{min(array.itemsize, 4)}")


def apply_tiles(index, data, arrays):
    offset = 0
    for codec, leaves, start, shape, count, size, checksum in index["tiles"]:
        tile, offset = data[offset : offset + size], offset + size
        assert xxhash.xxh3_64_hexdigest(tile) == checksum
        box = tuple(slice(a, a + n) for a, n in zip(start, shape, strict=True))
        boxes = np.stack([words(arrays[leaf])[box] for leaf in leaves])
        flat, width = boxes.reshape(-1), boxes.itemsize
        if codec == "raw":
            flat[:] = np.frombuffer(tile, flat.dtype)
        else:
            planes = np.frombuffer(zstandard.decompress(tile), np.uint8).reshape(-1, count)
            position = -1
            for n, column in enumerate(planes.T):
                value = int.from_bytes(column[-width:].tobytes(), "little")
                if codec == "planes":
                    flat[n] = value
                    continue
                position += 1 + int.from_bytes(column[:-width].tobytes(), "little")
                change = -(value + 1) // 2 if value % 2 else value // 2
                flat[position] = (int(flat[position]) + change) % 256**width
        for leaf, new in zip(leaves, boxes, strict=True):
            words(arrays[leaf])[box] = new


def digest(leaves, arrays):
    def mix(x):
        x = (x ^ x >> 16) * 0x85EBCA6B & MASK
        x = (x ^ x >> 13) * 0xC2B2AE35 & MASK
        return x ^ x >> 16

    rows = [[paths[0], shape, dtype] for paths, shape, dtype in leaves]
    text = json.dumps(rows, separators=(",", ":")).encode()
    for array in arrays:
        first = second = 0
        for n, word in enumerate(words(array).ravel().tolist()):
            row, column = divmod(n, words(array).shape[-1])
            key = mix(row + 0x9E3779B9 & MASK)
            a = mix((key + column * 0x9E3779B9 & MASK) ^ word)
            first, second = first + a, second + mix((a ^ mix(key)) + word & MASK)
        text += (first & MASK).to_bytes(4, "little") + (second & MASK).to_bytes(4, "little")
    return xxhash.xxh3_128_hexdigest(text)
