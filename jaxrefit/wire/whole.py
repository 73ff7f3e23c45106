"""The codecs for all the words of a region: ``planes``, and ``raw`` for what does not compress."""

import numpy as np

from jaxrefit.wire import loops, zstd
from jaxrefit.wire.tiles import Region, Tile


def encode(region: Region, words: np.ndarray) -> Tile:
    """The tile of a region's words, which is compressed if that makes it smaller."""
    words = words.ravel()
    planes = np.empty((words.itemsize, words.size), np.uint8)
    loops.planes.words_to_planes(words, planes)
    data = zstd.compress(planes.reshape(-1), words.size)
    if len(data) < words.nbytes:
        return Tile.of_bytes("planes", region, words.size, data)
    return Tile.of_bytes("raw", region, words.size, words.tobytes())


def decode(tile: Tile, word: np.dtype) -> np.ndarray:
    """The words of a whole tile: ``[leaves, *region.shape]``."""
    if tile.codec == "raw":
        words = np.require(tile.data().view(word), requirements="A")
    else:
        data = zstd.decompress(tile.data().data, [tile.words * word.itemsize], "A tile")
        planes = np.frombuffer(data, np.uint8).reshape(word.itemsize, tile.words)
        words = np.empty(tile.words, word)
        loops.planes.planes_to_words(planes, words)
    return words.reshape(-1, *tile.region.shape)
