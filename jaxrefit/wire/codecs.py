"""The codecs that a tile may name, and what each allows a row of an index to say."""

import numpy as np

from jaxrefit.core.dtypes import is_float, word_dtype, words_per_element
from jaxrefit.wire import fast
from jaxrefit.wire.compact.ranks import Ranked
from jaxrefit.wire.tiles import MAX_TILE_WORDS, Region, Tile

SPARSE_CODECS = ("fast", "compact")


def check_tile(codec: str, region: Region, count: int, size: int, dtype: np.dtype) -> None:
    """Raises a ``ValueError`` unless a row of an index could describe a sound tile."""
    volume = region.volume
    words = volume * len(region.leaves)
    word_bytes = word_dtype(dtype).itemsize
    if codec not in (*SPARSE_CODECS, "planes", "raw"):
        raise ValueError(f"unknown codec {codec!r:.40}")
    if not 0 < count <= min(words, MAX_TILE_WORDS):
        raise ValueError(f"a tile of {words} words claims {count}; the limit is {MAX_TILE_WORDS}")
    if codec == "fast":
        if volume >= 2**32:
            raise ValueError(f"a tile covers {volume} words of a leaf; the limit is 2**32")
    elif codec == "compact":
        _check_compact(region, count, dtype)
    elif count != words:
        raise ValueError(f"a whole tile of {words} words claims {count}")
    elif codec == "raw" and size != count * word_bytes:
        raise ValueError(f"a raw tile of {count} words has {size} bytes")
    if not 0 < size <= count * (word_bytes + 8) + 1024:
        raise ValueError(f"a {codec} tile of {count} words has {size} bytes")


def words_by_leaf(tile: Tile, dtype: np.dtype) -> np.ndarray:
    """How many words a tile writes in each of its leaves. It needs no weights."""
    region = tile.region
    if tile.is_whole:
        return np.full(len(region.leaves), region.volume)
    if tile.codec == "compact":
        return Ranked.from_tile(tile, dtype).per_leaf * words_per_element(dtype)
    positions = fast.decode([tile], word_dtype(dtype)).positions
    return np.bincount(positions // region.volume, minlength=len(region.leaves))


def _check_compact(region: Region, count: int, dtype: np.dtype) -> None:
    width = words_per_element(dtype)
    splits_elements = any(n % width for n in (region.start[-1], region.shape[-1], count))
    if splits_elements or not is_float(dtype):
        raise ValueError("a compact tile holds something other than whole floats")
    if region.positions > MAX_TILE_WORDS:
        raise ValueError(
            f"a compact tile covers {region.positions} words; the limit is {MAX_TILE_WORDS}"
        )
