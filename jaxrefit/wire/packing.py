"""Between tables, whose indices count through shards, and tiles, which count through regions.

``pack`` is the last step of a writer, and ``unpack`` the first of a reader. One call of either
handles many tiles.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxrefit.core import boxes
from jaxrefit.wire import cells, fast, loops
from jaxrefit.wire.fast import Changes
from jaxrefit.wire.layout import Layout
from jaxrefit.wire.tables import Runs, Table
from jaxrefit.wire.tiles import Region, Tile


class Plan(NamedTuple):
    """Changes to the same box of some leaves that are alike, and the cells to cut that box into.

    Attributes:
        changes: How many the runs hold.
        places: The place of each run's leaf among the regions' leaves.
        shape: That of the box.
        cell_shape: That of a cell.
        regions: That of each cell.
    """

    runs: Runs
    changes: int
    places: np.ndarray
    shape: np.ndarray
    cell_shape: np.ndarray
    regions: list[Region]


def plan(tables: Sequence[Table], layout: Layout, density: float | None) -> Plan:
    """All that ``pack`` needs to know before it reads a change.

    Args:
        tables: Their runs for one leaf must rise from each table to the next.
        density: The share of the words that changed, which decides how finely the box is cut into
            cells. None leaves it whole.
    """
    runs = Runs.of(tables, "diffs")
    shards = np.array(list(dict.fromkeys(runs.shards.tolist())))  # They rise.
    places = shards.searchsorted(runs.shards)
    leaves = tuple(layout.leaves[shards].tolist())
    box = layout.shards[shards[0]].box
    shape = cell = boxes.shape_of(box)
    if density is not None:
        leaf_shape = layout.schema.leaves[leaves[0]].word_shape
        cell = cells.cell_shape_for_changes(leaf_shape, shape, density * len(leaves))
    corners = cells.cells(shape, cell, boxes.start_of(box))
    return Plan(
        runs=runs,
        changes=int(runs.counts.sum()),
        places=places,
        shape=np.array(shape, np.int64),
        cell_shape=np.array(cell, np.int64),
        regions=[Region(leaves, *corner) for corner in corners],
    )


def pack(plan: Plan) -> list[Tile]:
    """The ``fast`` tiles of a plan's changes."""
    runs = plan.runs
    positions = np.empty(plan.changes, np.int64)
    diffs = np.empty(plan.changes, runs.tables[0].diffs.dtype)
    ends = np.zeros(len(plan.regions), np.int64)
    loops.boxes.cut_into_cells(
        runs.counts,
        runs.index_addresses,
        runs.value_addresses,
        plan.places,
        plan.shape,
        plan.cell_shape,
        np.empty(plan.changes, np.uint32),
        np.empty(plan.changes, np.int64),
        positions,
        diffs,
        ends,
    )
    return fast.encode(Changes(plan.regions, ends, positions, diffs))


def unpack(tiles: Sequence[Tile], layout: Layout) -> Table:
    """The table of some ``fast`` tiles whose words have one dtype, for a layout's shards.

    Raises:
        CorruptError: If a tile is malformed.
    """
    word = layout.word_dtypes[tiles[0].region.leaves[0]]
    return place(fast.decode(tiles, word), layout)


def place(changes: Changes, layout: Layout) -> Table:
    """The table of those of some changes that lie in a layout's shards."""
    regions = changes.regions
    leaves, first_leaves, end_leaves = _leaves_of(regions)
    tile_boxes = boxes.as_array([(region.start, region.shape) for region in regions], layout.axes)

    # Every run has a change, and comes from one leaf of one tile and one of that leaf's shards.
    room = changes.positions.size * layout.most_copies + 1
    holders_before = np.zeros(leaves.size + 1, np.int64)
    holders_before[1:] = (layout.first_holders[leaves + 1] - layout.first_holders[leaves]).cumsum()
    pairs = int((holders_before[end_leaves] - holders_before[first_leaves]).sum())
    shards = np.empty(min(pairs, room), np.int64)
    ends = np.empty_like(shards)
    indices = np.empty(room, layout.index_dtype)
    diffs = np.empty(room, changes.diffs.dtype)
    runs = loops.boxes.place_in_shards(
        tile_boxes,
        changes.ends,
        first_leaves,
        end_leaves,
        leaves,
        changes.positions,
        changes.diffs,
        layout.first_holders,
        layout.holders,
        layout.boxes,
        layout.frames,
        layout.ranks,
        shards,
        ends,
        indices,
        diffs,
    )
    return Table.end_to_end(shards[:runs], ends[:runs], indices, diffs)


def _leaves_of(regions: Sequence[Region]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One array of the leaves of some regions, with each region's start and end in that array."""
    leaves: list[int] = []
    firsts = []
    ends = []
    last = None
    for region in regions:
        if region.leaves != last:  # The cells of the same leaves lie side by side.
            last = region.leaves
            first = len(leaves)
            leaves += last
        firsts.append(first)
        ends.append(len(leaves))
    return np.array(leaves, np.int64), np.array(firsts, np.int64), np.array(ends, np.int64)
