"""Turns a delta's sparse tiles into patches for a receiver's own batches and shards."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from jaxrefit.core.tree import Tree
from jaxrefit.delta.diff import chunk_size
from jaxrefit.delta.patch import Patch, unravel
from jaxrefit.delta.tiles import Tile

# Columns of changes: the leaf's place in its batch, the step, and one coordinate for each axis.
_Columns = list[np.ndarray]


def decode_patches(
    tiles: Iterable[Tile], tree: Tree, holders: Mapping[int, Sequence[int]]
) -> Iterator[Patch]:
    """Patches for ``tree``, in which ``holders`` lists the leaves that hold each of the delta's.

    A batch's changes come from many tiles, and each patch costs a round on the devices. So they
    wait for each other, as far as memory allows.
    """
    places = {
        leaf: (number, member)
        for number, batch in enumerate(tree.batches)
        for member, leaf in enumerate(batch.indices)
    }
    limit = 2 * chunk_size(tree.scratch_bytes)
    waiting: dict[int, list[_Columns]] = defaultdict(list)

    def release(numbers: Iterable[int]) -> Iterator[Patch]:
        for number in sorted(numbers):
            members, steps, *axes = map(np.concatenate, zip(*waiting.pop(number), strict=True))
            yield Patch.route(tree.batches[number], members, axes, steps)

    for tile in tiles:
        word = tree.layouts[holders[tile.box.leaves[0]][0]].word_dtype
        homes = [[places[i] for i in holders[leaf]] for leaf in tile.box.leaves]
        touched = set()
        for number, columns in _by_batch(tile, word, homes):
            waiting[number].append(columns)
            touched.add(number)
        for numbers in (waiting.keys() - touched, touched):
            if sum(len(columns[0]) for held in waiting.values() for columns in held) > limit:
                yield from release(numbers)
    yield from release(list(waiting))


def _by_batch(
    tile: Tile, word: np.dtype, homes: Sequence[Sequence[tuple[int, int]]]
) -> Iterator[tuple[int, _Columns]]:
    """Splits a tile's changes, given the (batch, member) pairs that hold each of its leaves."""
    box = tile.box
    positions, steps = tile.changes(word)
    edges = np.searchsorted(positions, np.arange(len(homes) + 1) * box.volume).tolist()
    runs = defaultdict(list)
    for row, held in enumerate(homes):
        for number, member in held:
            runs[number].append((member, slice(edges[row], edges[row + 1])))
    for number, pieces in runs.items():
        members, spans = zip(*pieces, strict=True)
        _, *axes = unravel(np.concatenate([positions[span] for span in spans]), (0, *box.shape))
        yield (
            number,
            [
                np.repeat(members, [span.stop - span.start for span in spans]),
                np.concatenate([steps[span] for span in spans]),
                *(axis + start for axis, start in zip(axes, box.start, strict=True)),
            ],
        )
