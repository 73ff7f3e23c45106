"""The ``fast`` codec: the byte planes of the gaps between changes, and of their diffs."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxrefit.core.boxes import addresses_of
from jaxrefit.core.errors import CorruptError
from jaxrefit.wire import loops, zstd
from jaxrefit.wire.tiles import MAX_TILE_WORDS, Region, Tile

MAX_GAP_PLANES = 7


class Changes(NamedTuple):
    """The content of some tiles whose words have one dtype, end to end.

    Attributes:
        regions: That of each tile.
        ends: int64 ``[tiles]``, the end of each tile's changes.
        positions: int64 ``[changes]``, which rise within each tile's region.
        diffs: ``[changes]``, each new word minus the old one.
    """

    regions: Sequence[Region]
    ends: np.ndarray
    positions: np.ndarray
    diffs: np.ndarray

    @classmethod
    def of_one_tile(cls, region: Region, positions: np.ndarray, diffs: np.ndarray) -> "Changes":
        return cls([region], np.array([positions.size], np.int64), positions, diffs)


def encode(changes: Changes) -> list[Tile]:
    """A tile for each region that has changes, or several if it has more than a tile may hold."""
    regions = []
    ends = []
    counts = []
    start = 0
    for region, end in zip(changes.regions, changes.ends.tolist(), strict=True):
        while start < end:
            count = min(end - start, MAX_TILE_WORDS)
            start += count
            regions.append(region)
            ends.append(start)
            counts.append(count)
    if not regions:
        return []

    gaps = np.empty(max(counts), np.int64)
    data = np.empty(start * (MAX_GAP_PLANES + changes.diffs.itemsize), np.uint8)
    data_ends = np.empty(len(ends), np.int64)
    loops.planes.changes_to_planes(
        np.array(ends, np.int64), changes.positions, changes.diffs, gaps, data, data_ends
    )

    tiles = []
    start = 0
    for region, count, end in zip(regions, counts, data_ends.tolist(), strict=True):
        tiles.append(Tile.of_bytes("fast", region, count, zstd.compress(data[start:end], count)))
        start = end
    return tiles


def decode(tiles: Sequence[Tile], word: np.dtype) -> Changes:
    """The changes in some ``fast`` tiles, whatever bytes those hold.

    Raises:
        CorruptError: If a tile is malformed, or has a position outside its region.
    """
    contents = []
    for tile in tiles:
        count = tile.words
        fewest_bytes = word.itemsize * count
        sizes = range(fewest_bytes, fewest_bytes + MAX_GAP_PLANES * count + 1, count)
        contents.append(zstd.decompress(tile.data().data, sizes, "A tile"))

    regions = [tile.region for tile in tiles]
    ends = np.array(list(itertools.accumulate(tile.words for tile in tiles)), np.int64)
    positions = np.empty(ends[-1], np.int64)
    diffs = np.empty(ends[-1], word)
    is_sound = loops.planes.planes_to_changes(
        addresses_of(contents),
        np.fromiter(map(len, contents), np.int64),
        ends,
        np.array([region.positions for region in regions], np.int64),
        positions,
        diffs,
    )
    if not is_sound:
        raise CorruptError("A tile has a position past the end of its region. Encode it again.")
    return Changes(regions, ends, positions, diffs)
