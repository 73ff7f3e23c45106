"""One delta or anchor on its way into some weights: it is verified, and only then written."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxrefit.core import pool
from jaxrefit.core.errors import CorruptError
from jaxrefit.replica.segments import ClassCounts, CompactTile
from jaxrefit.replica.shards import Addable, Shards
from jaxrefit.replica.whole import WholeLeaves
from jaxrefit.wire import fast, packing
from jaxrefit.wire.layout import Layout
from jaxrefit.wire.tables import Table
from jaxrefit.wire.tiles import Tile

# One job unpacks between so many changes. Each has a fixed cost, for which it needs the GIL.
_FEWEST_CHANGES_OF_A_JOB = 2**15
_MOST_CHANGES_OF_A_JOB = 2**20

_TABLE_BYTES = 8  # Of a change in a table, with its index and two bf16 words.


@dataclass(eq=False)
class Piece:
    """Some ``fast`` tiles whose words have one dtype, and their tables if memory allowed.

    Attributes:
        words: The changes that the tiles hold.
    """

    tiles: list[Tile]
    words: int
    tables: Sequence[Table] | None = None


class Update:
    """Call ``count_classes``, then ``check``, and ``write`` only if the sums give the right digest.

    Args:
        tiles: At least those that touch the shards.
        me: This process's number among those that hold the weights.
    """

    def __init__(self, shards: Shards, tiles: Sequence[Tile], me: int, *, is_anchor: bool) -> None:
        layout = shards.layout
        words = sum(tile.words for tile in tiles)
        if words > layout.schema.nbytes:
            raise CorruptError(
                f"The update claims {words} words, for weights of {layout.schema.nbytes} bytes. "
                "It was not written by jaxrefit."
            )
        self._shards = shards
        self._whole = WholeLeaves([x for x in tiles if x.is_whole], layout, is_anchor=is_anchor)
        sparse = [tile for tile in tiles if not tile.is_whole]
        replaced = self._whole.leaves
        if replaced and not all(replaced.isdisjoint(tile.region.leaves) for tile in sparse):
            raise CorruptError("A leaf is sent both whole and as changes. Encode it again.")

        self._pieces = _in_pieces([tile for tile in sparse if tile.codec == "fast"], layout)
        self._compact: dict[Piece, CompactTile] = {}
        for tile in _held([tile for tile in sparse if tile.codec == "compact"], layout):
            self._pieces.append(Piece([], tile.words))
            self._compact[self._pieces[-1]] = CompactTile(tile, shards, me)
        self._sums = shards.sums.copy()

    def count_classes(self) -> ClassCounts:
        """What other processes must know of this one's weights to read ``compact`` tiles."""
        shared = [tile for tile in self._compact.values() if tile.is_shared]
        counts = pool.run_together([tile.own_counts for tile in shared])
        return {tile.name: text for tile, text in zip(shared, counts, strict=True)}

    def check(self, class_counts: ClassCounts) -> np.ndarray:
        """The sums that the shards would have afterwards. It overwrites no version."""
        shards = self._shards
        if self._whole.leaves:
            replaced = self._whole.shards
            self._sums[replaced] = shards.stage(self._whole)[replaced]
        if self._whole.is_anchor:
            return self._sums

        waves = _in_waves(self._pieces, shards.layout)
        keeps_tables = len(waves) == 1
        for wave in waves:
            unpack = functools.partial(self._unpack, class_counts, keeps_tables)
            tables = pool.run_together([functools.partial(unpack, piece) for piece in wave])
            self._sums += shards.check(tables)
            del tables
        return self._sums

    def write(self) -> None:
        shards = self._shards
        with shards.writing():
            add_pieces(shards, self._pieces)
            if self._whole.leaves:
                shards.put(self._whole, self._sums)
            shards.sums = self._sums

    def _unpack(self, class_counts: ClassCounts, keeps_table: bool, piece: Piece) -> Table:
        layout = self._shards.layout
        if piece in self._compact:
            changes = self._compact[piece].expand(class_counts)
            table = packing.place(changes, layout)
            if not keeps_table:  # The ranks will mean nothing once the first word is written.
                piece.tiles = fast.encode(changes)
        else:
            table = packing.unpack(piece.tiles, layout)
        if keeps_table:
            piece.tables = [table]
        return table


def add_pieces(shards: Addable, pieces: Sequence[Piece]) -> None:
    """Writes changes that have been verified. It unpacks those whose tables were not kept."""
    layout = shards.layout
    for wave in _in_waves(pieces, layout):
        packed = [piece.tiles for piece in wave if piece.tiles and piece.tables is None]
        tables = pool.run_together([functools.partial(packing.unpack, x, layout) for x in packed])
        for piece in wave:
            tables += piece.tables or ()
        if tables:
            shards.add(tables)
        del tables


def _in_pieces(tiles: Sequence[Tile], layout: Layout) -> list[Piece]:
    """Joins small tiles, and gives the largest pieces first so that the threads end together."""
    share = min(sum(tile.words for tile in tiles), _wave_words(layout)) // (8 * pool.THREADS)
    limit = min(max(share, _FEWEST_CHANGES_OF_A_JOB), _MOST_CHANGES_OF_A_JOB)
    pieces: list[Piece] = []
    last_word = np.dtype(bool)  # No word has this dtype.
    for tile in tiles:
        word = layout.word_dtypes[tile.region.leaves[0]]
        if word == last_word and pieces[-1].words + tile.words <= limit:
            pieces[-1].tiles.append(tile)
            pieces[-1].words += tile.words
        else:
            pieces.append(Piece([tile], tile.words))
        last_word = word
    if len(pieces) <= 16 * pool.THREADS:  # With more, a batch's pieces should stay in one wave.
        pieces.sort(key=lambda piece: -piece.words)
    return pieces


def _in_waves(pieces: Sequence[Piece], layout: Layout) -> list[list[Piece]]:
    """One or more *waves* of pieces, whose tables take at most an eighth of the shards' size."""
    room = _wave_words(layout)
    waves: list[list[Piece]] = [[]]
    words = 0
    for piece in pieces:
        if waves[-1] and words + piece.words > room:
            waves.append([])
            words = 0
        waves[-1].append(piece)
        words += piece.words
    return waves


def _wave_words(layout: Layout) -> int:
    return max(layout.nbytes // 8, 2**20) // (_TABLE_BYTES * max(layout.most_copies, 1))


def _held(tiles: Sequence[Tile], layout: Layout) -> list[Tile]:
    """The tiles that touch some shard, in the shards' order. A prefetch can bring others too."""
    found = []
    for tile in tiles:
        box = tile.region.box
        overlaps = (x for leaf in tile.region.leaves for x in layout.overlaps(leaf, box))
        first = next(overlaps, None)
        if first is not None:
            found.append((first[0], tile))
    found.sort(key=lambda pair: pair[0])
    return [tile for _, tile in found]
