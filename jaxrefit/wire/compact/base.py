"""The base's words in a tile's region, and which of them are candidates for its ranks.

A *candidate* is an element whose exponent has a class. Both ends list them here, so they agree on
the ranks. A *key* is a class, and then a place in the order.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from jaxrefit.core import dtypes
from jaxrefit.core.boxes import Box, address_of, unravel
from jaxrefit.core.dtypes import Shape
from jaxrefit.wire import loops
from jaxrefit.wire.tiles import Region

# Takes a leaf's number and a box. It returns the base's words there, C-contiguous, and which of
# them this process holds, or None if it holds them all.
ReadBox = Callable[[int, Box], tuple[np.ndarray, np.ndarray | None]]

_MOST_STRIPS = 16


class Order(NamedTuple):
    """The order of the elements in a box: by leaf, by *strip* of columns, and then row by row.

    A reader that holds some of the columns thus holds a few long runs of the order, and needs
    little from the processes that hold the others. All of these count elements, and not words.
    """

    start: Shape
    shape: Shape

    @classmethod
    def of(cls, region: Region, dtype: np.dtype) -> Self:
        return cls(_in_elements(region.start, dtype), _in_elements(region.shape, dtype))

    @property
    def volume(self) -> int:
        return math.prod(self.shape)

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def strips(self) -> int:
        return math.gcd(self.shape[-1], _MOST_STRIPS)

    def as_array(self) -> np.ndarray:
        """The rows, the columns and the strips, for compiled loops."""
        return np.array([self.rows, self.shape[-1], self.strips], np.int64)

    def places(self, positions: np.ndarray) -> np.ndarray:
        """Row-major positions in one leaf's box, as places in the order."""
        strip_columns = self.shape[-1] // self.strips
        row, strip, column = unravel(positions, (self.rows, self.strips, strip_columns))
        return (strip * self.rows + row) * strip_columns + column


class Base:
    """What this process holds of the base in a region, in the form that the loops take."""

    def __init__(self, region: Region, dtype: np.dtype, read: ReadBox) -> None:
        box = region.box
        self._arrays = [read(leaf, box) for leaf in region.leaves]
        self.addresses = np.array([address_of(words) for words, _ in self._arrays], np.int64)
        self.order = Order.of(region, dtype).as_array()
        self.field = np.array(dtypes.exponent_field(dtype), np.int64)
        self.width = dtypes.words_per_element(dtype)
        self.like = np.empty(0, dtypes.word_dtype(dtype))
        self._elements = region.positions // self.width

    def candidate_keys(self, exponents: range) -> np.ndarray:
        """The rising uint32 keys of the candidates that this process holds."""
        keys, strips, slots = self.candidates(exponents)
        rising = np.empty_like(keys)
        loops.ranks.sort_candidates(keys, strips, slots, rising)
        return rising

    def candidates(self, exponents: range) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Their keys in row-major order, their strips, and zeros for each class and strip."""
        slots = np.zeros((len(exponents), self.addresses.size * self.order[2]), np.uint32)
        if not exponents:
            return np.zeros(0, np.uint32), np.zeros(0, np.uint32), slots
        held_addresses = [0 if held is None else address_of(held) for _, held in self._arrays]
        keys = np.empty(self._elements + loops.finding.SPARE_ENTRIES, np.uint32)
        strips = np.empty(self._elements, np.uint32)
        count = loops.ranks.list_candidates(
            self.addresses,
            np.array(held_addresses, np.int64),
            self.order,
            self.field,
            self.width,
            exponents.start,
            len(exponents),
            self.like,
            keys,
            strips,
        )
        return keys[:count], strips[:count], slots


def _in_elements(axes: Shape, dtype: np.dtype) -> Shape:
    """Coordinates or a shape of words, in elements."""
    return (*axes[:-1], axes[-1] // dtypes.words_per_element(dtype))
