"""The bytes of a ``compact`` tile. They decode without the base: only the ranks' places need it."""

import struct
from dataclasses import dataclass
from typing import Self

import numpy as np

from jaxrefit.core import dtypes
from jaxrefit.core.errors import CorruptError
from jaxrefit.wire import loops
from jaxrefit.wire.tiles import MAX_CLASSES, Region, Tile

_HEADER = struct.Struct("<HB")  # The lowest exponent that has a class, and the number of classes.


@dataclass(frozen=True)
class Ranked:
    """The changes of a tile, sorted by class and then by rank.

    Attributes:
        exponents: There is one class for each. A last class has the other changes, and in it the
            rank of a change is its place in the order.
        counts: int64 ``[classes + 1]``, the changed elements in each class.
        per_leaf: int64 ``[leaves]``, those in each leaf, for readers that have no base.
        ranks: int64 ``[changes]``.
        diffs: ``[changes, words of an element]``.
    """

    exponents: range
    counts: np.ndarray
    per_leaf: np.ndarray
    ranks: np.ndarray
    diffs: np.ndarray

    def to_tile(self, region: Region) -> Tile:
        values = np.empty(self.ranks.size + 2 * self.diffs.size, np.int64)
        flips = loops.ranks.ranks_to_values(self.counts, self.ranks, self.diffs, values)
        summary = np.concatenate([self.counts, [flips], self.per_leaf])
        data = [
            _HEADER.pack(self.exponents.start, len(self.exponents)),
            encode_groups(summary, [self.counts.size + 1, self.per_leaf.size]),
            encode_groups(values, _group_sizes(self.counts, self.diffs.shape[1], flips)),
        ]
        return Tile.of_bytes("compact", region, self.diffs.size, b"".join(data))

    @classmethod
    def from_tile(cls, tile: Tile, dtype: np.dtype) -> Self:
        """Raises a ``CorruptError`` unless the tile's bytes are well formed."""
        exponents = exponents_of(tile, dtype)
        width = dtypes.words_per_element(dtype)
        classes = len(exponents) + 1
        changes = tile.words // width

        data = tile.data()[_HEADER.size :]
        summary, data = decode_groups(data, [classes + 1, len(tile.region.leaves)])
        counts = summary[:classes]
        flips = int(summary[classes])
        per_leaf = summary[classes + 1 :]
        if counts.sum() != changes or per_leaf.sum() != changes or flips > tile.words:
            raise malformed(f"its counts do not add up to {changes}")

        values, data = decode_groups(data, _group_sizes(counts, width, flips))
        if data.size:
            raise malformed(f"{data.size} bytes are left over")
        ranks = np.empty(changes, np.int64)
        diffs = np.empty((changes, width), dtypes.word_dtype(dtype))
        elements = tile.region.positions // width
        if not loops.ranks.values_to_ranks(counts, values, elements, ranks, diffs):
            raise malformed("a rank or a diff is out of range")
        return cls(exponents, counts, per_leaf, ranks, diffs)


def exponents_of(tile: Tile, dtype: np.dtype) -> range:
    """The exponents that have a class, from a tile's first bytes."""
    if tile.size < _HEADER.size:
        raise malformed("it ends too soon")
    low, classes = _HEADER.unpack_from(tile.data().data)
    if classes > MAX_CLASSES or low + classes > 2 ** dtypes.exponent_field(dtype)[1]:
        raise malformed(f"it has {classes} classes from the exponent {low}")
    return range(low, low + classes)


def malformed(problem: str) -> CorruptError:
    return CorruptError(f"A compact tile is malformed: {problem}. Encode it again.")


def encode_groups(values: np.ndarray, sizes: list[int]) -> bytes:
    """One block of a tile. ``values`` are int64, and begin with groups of ``sizes``, end to end."""
    used = np.array([size for size in sizes if size], np.int64)
    histogram = np.empty(loops.golomb.BIT_LENGTHS, np.int64)
    data = np.zeros(loops.golomb.most_bytes(sum(sizes), used.size), np.uint8)
    size = loops.golomb.encode(values, used, histogram, data)
    return data[:size].tobytes()


def decode_groups(data: np.ndarray, sizes: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """The values of the block at the start of ``data``, and the bytes after it."""
    used = np.array([size for size in sizes if size], np.int64)
    values = np.empty(sum(sizes), np.int64)
    size = loops.golomb.decode(data, used, values)
    if size < 0:
        raise malformed(loops.golomb.PROBLEMS[size])
    return values, data[size:]


def _group_sizes(counts: np.ndarray, width: int, flips: int) -> list[int]:
    """The gaps of each class, the diffs of each class for each word of an element, the flips."""
    return [*counts.tolist() * (1 + width), flips]
