"""Tiles, the pieces of a delta or an anchor that each decode alone."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import xxhash

from jaxrefit.core import boxes
from jaxrefit.core.dtypes import Shape
from jaxrefit.core.errors import CorruptError
from jaxrefit.core.spool import Spool

MAX_TILE_WORDS = 2**22

# A compact tile has at most so many classes, and a place in its order fits in so many bits.
MAX_CLASSES = 32
PLACE_BITS = 22


class Region(NamedTuple):
    """The same box of words in each of some leaves, which share a shape and a dtype.

    A *position* counts through the box in row-major order, and on through the next leaf's.
    """

    leaves: tuple[int, ...]
    start: Shape
    shape: Shape

    @property
    def volume(self) -> int:
        """The words in one leaf's box."""
        return math.prod(self.shape)

    @property
    def positions(self) -> int:
        """The words in the boxes of all the leaves."""
        return self.volume * len(self.leaves)

    @property
    def box(self) -> boxes.Box:
        return boxes.box_at(self.start, self.shape)


class Tile(NamedTuple):
    """``words`` changed words of a region, or all of its words, as ``size`` bytes.

    Attributes:
        load: Returns those bytes, which may lie on a disk until then.
    """

    codec: str
    region: Region
    words: int
    size: int
    checksum: str
    load: Callable[[], np.ndarray]

    @classmethod
    def of_bytes(cls, codec: str, region: Region, words: int, data: bytes) -> Self:
        checksum = xxhash.xxh3_64_hexdigest(data)
        return cls(codec, region, words, len(data), checksum, lambda: np.frombuffer(data, np.uint8))

    @property
    def is_whole(self) -> bool:
        return self.codec in ("planes", "raw")

    def spooled(self, spool: Spool) -> Self:
        """The same tile, with its bytes in ``spool``."""
        return self._replace(load=spool.keep(self.load()))

    def data(self) -> np.ndarray:
        """Its bytes, checked."""
        data = self.load()
        if xxhash.xxh3_64_hexdigest(data.data) != self.checksum:
            raise CorruptError("A tile does not match its checksum. Fetch the delta again.")
        return data
