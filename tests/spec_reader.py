"""A reader written from docs/format.md alone. It shares no code with jaxrefit."""

import json
import math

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
        elif codec == "compact":
            apply_compact(tile, boxes, arrays[leaves[0]].dtype)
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


def read_groups(data, sizes):
    """The groups at the start of some bytes, and the bytes after them."""
    used = [size for size in sizes if size]
    settings = [byte for byte, size in zip(data, used, strict=False) for _ in range(size)]
    bits = "".join(f"{byte:08b}"[::-1] for byte in data[len(used) :])
    at, heads, values = 0, [], []
    for byte in settings:
        heads.append(bits.index("1", at) - at if byte >> 5 & 3 else None)
        at += 0 if heads[-1] is None else heads[-1] + 1
    at += -at % 8
    for byte, head in zip(settings, heads, strict=True):
        width, top = byte & 31, head or 0
        if byte >> 5 & 3 == 2 and head:
            width, top = width + head - 1, 1
        values.append((byte >> 7) + top * 2**width + int("0" + bits[at : at + width][::-1], 2))
        at += width
    stream = iter(values)
    return [[next(stream) for _ in range(n)] for n in sizes], data[len(used) + (at + 7) // 8 :]


def apply_compact(tile, boxes, dtype):
    low, classes = int.from_bytes(tile[:2], "little"), tile[2]
    ((*counts, flipped), per_leaf), rest = read_groups(tile[3:], [classes + 2, len(boxes)])
    width, bits, info = max(dtype.itemsize // 4, 1), 8 * boxes.itemsize, ml_dtypes.finfo(dtype)
    (*groups, flips), rest = read_groups(rest, counts * (1 + width) + [flipped])
    assert not rest

    elements = boxes.reshape(-1, width)
    numbers = np.arange(len(elements)).reshape(len(boxes), -1, boxes.shape[-1] // width)
    strips = math.gcd(numbers.shape[-1], 16)
    order = np.concatenate([x.ravel() for leaf in numbers for x in np.split(leaf, strips, axis=1)])
    exponents = elements[order, -1].astype(int) >> info.nmant % 32 & 2**info.nexp - 1
    members = [order[exponents == low + n] for n in range(classes)] + [order]
    changed = [
        members[n][rank]
        for n, gaps in enumerate(groups[: classes + 1])
        for rank in np.cumsum(np.add(gaps, 1)).astype(int) - 1
    ]
    assert (
        np.bincount(np.array(changed) // numbers[0].size, minlength=len(boxes)).tolist() == per_leaf
    )
    flips = set((np.cumsum(np.add(flips, 1)) - 1).tolist())
    for n, value in enumerate(x for group in groups[classes + 1 :] for x in group):
        at = changed[n % len(changed)], n // len(changed)
        change = -(value + 1) // 2 if value % 2 else value // 2
        elements[at] = (int(elements[at]) + change + (n in flips) * 2 ** (bits - 1)) % 2**bits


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
