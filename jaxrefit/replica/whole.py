"""The leaves that an update brings whole, and decoding them for any shards."""

import functools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jaxrefit.core import boxes, pool
from jaxrefit.core.boxes import Box
from jaxrefit.core.progress import progress
from jaxrefit.wire import loops, whole
from jaxrefit.wire.digest import add_sums
from jaxrefit.wire.layout import Layout
from jaxrefit.wire.tiles import Tile


class WholeLeaves:
    """Some whole tiles. Those of an anchor stand for every leaf.

    Attributes:
        leaves: The numbers of the leaves.
        shards: The layout's shards of them.
    """

    def __init__(self, tiles: Sequence[Tile], layout: Layout, *, is_anchor: bool) -> None:
        self.is_anchor = is_anchor
        self._layout = layout
        self._tiles = tiles
        self._tiles_of: dict[int, list[int]] = {}
        if is_anchor:
            self._tiles_of = {leaf: [] for leaf in range(len(layout.schema.leaves))}
        for number, tile in enumerate(tiles):
            for leaf in tile.region.leaves:
                self._tiles_of.setdefault(leaf, []).append(number)
        self.leaves = self._tiles_of.keys()
        shards = [shard for leaf in self.leaves for shard in layout.shards_of(leaf)]
        self.shards = np.array(shards, np.int64)

    def decode_into(self, frames: Mapping[int, np.ndarray], *, shows_progress: bool) -> None:
        """Writes the words of some shards, each to the array of its frame."""

        def write(tile: Tile) -> None:
            words = self._decode(tile)
            box = tile.region.box
            for place, shard, shared in self._overlaps(tile):
                if shard in frames:
                    target = boxes.relative(shared, self._layout.shards[shard].frame)
                    frames[shard][target] = words[place][boxes.relative(shared, box)]

        leaves = {self._layout.shards[shard].leaf for shard in frames}
        numbers = sorted({number for leaf in leaves for number in self._tiles_of[leaf]})
        shown = progress(numbers, "loading an anchor", verbose=self.is_anchor and shows_progress)
        pool.run_all(functools.partial(write, self._tiles[number]) for number in shown)

    def sums(self) -> np.ndarray:
        """The sums that the tiles give each of the layout's shards. It keeps none of the words."""
        sums = np.zeros((len(self._layout.shards), 2), np.uint32)
        tiles = progress(self._tiles, "checking an anchor", verbose=self.is_anchor)
        for shards, found in pool.run_in_order(functools.partial(self._sum, x) for x in tiles):
            add_sums(sums, shards, found)
        return sums

    def _sum(self, tile: Tile) -> tuple[np.ndarray, np.ndarray]:
        """The shards that a tile touches, and what it adds to the sums of each."""
        layout = self._layout
        words = self._decode(tile)
        addresses = []
        touched = []
        corners = []
        for place, shard, shared in self._overlaps(tile):
            addresses.append(boxes.address_of(words[place]))
            touched.append(shard)
            corners.append((boxes.start_of(shared), boxes.shape_of(shared)))

        # Each overlap is a shard to the loop, with the tile's own box as its frame.
        shards = np.array(touched, np.int64)
        shared_boxes = boxes.as_array(corners, layout.axes)
        tile_box = boxes.as_array([(tile.region.start, tile.region.shape)], layout.axes)
        sums = np.zeros((shards.size, 2), np.uint32)
        loops.hashing.sum_words(
            np.array(addresses, np.int64),
            shared_boxes,
            tile_box.repeat(shards.size, axis=0),
            layout.leaf_boxes[shards],
            layout.ranks[shards],
            np.arange(shards.size),
            np.zeros_like(shards),
            shared_boxes[:, boxes.LENGTH].prod(axis=1),
            words.reshape(-1),
            sums,
        )
        return shards, sums

    def _decode(self, tile: Tile) -> np.ndarray:
        return whole.decode(tile, self._layout.word_dtypes[tile.region.leaves[0]])

    def _overlaps(self, tile: Tile) -> Iterator[tuple[int, int, Box]]:
        """Each shard that a tile touches: its leaf's place in the tile, itself, and their box."""
        box = tile.region.box
        for place, leaf in enumerate(tile.region.leaves):
            for shard, shared in self._layout.overlaps(leaf, box):
                yield place, shard, shared
