"""Loops that carry changes between the boxes of shards and those of tiles.

Boxes come as an int64 array ``[boxes, 2, axes]`` from ``core.boxes.as_array``. A box is read as a
matrix: its *columns* are its last axis, and its *rows* count through all the others.
"""

import numpy as np

from jaxrefit.core.boxes import LENGTH, START
from jaxrefit.wire.loops.compiling import Loop, Output, helper
from jaxrefit.wire.loops.intrinsics import array_at, divide, divide_by, smaller


@helper
def move_row(
    row: int, rank: int, sources: np.ndarray, source: int, targets: np.ndarray, target: int
) -> int:
    """The number in one box of a row of another, or -1 if the row lies outside it."""
    moved = 0
    stride = 1
    for axis in range(rank - 2, -1, -1):
        offset = row
        if axis:
            row, offset = divide(row, sources[source, LENGTH, axis])
        offset += sources[source, START, axis] - targets[target, START, axis]
        if not 0 <= offset < targets[target, LENGTH, axis]:
            return -1
        moved += offset * stride
        stride *= targets[target, LENGTH, axis]
    return moved


@Loop
def cut_into_cells(
    counts: np.ndarray,
    index_addresses: np.ndarray,
    diff_addresses: np.ndarray,
    places: np.ndarray,
    shape: np.ndarray,
    cell_shape: np.ndarray,
    cells: Output,
    unsorted: Output,
    positions: Output,
    diffs: Output,
    ends: Output,
) -> None:
    """Sorts the changes to one shard of some leaves by cell, and gives their positions there.

    Args:
        counts: The changes in each run. Runs come by leaf, and then by index.
        index_addresses: Where each run's uint32 indices lie.
        diff_addresses: Where its diffs lie.
        places: The place of each run's leaf among the leaves.
        shape: That of the shard.
        cell_shape: That of a cell. The last cell along an axis may be shorter.
        cells: Scratch for each change's cell.
        unsorted: Scratch for its position.
        ends: Starts as zeros, and gets the end of each cell's changes.
    """
    if ends.size == 1:  # The shard is one cell, so its changes are in order already.
        volume = 1
        for axis in range(shape.size):
            volume *= shape[axis]
        for run in range(counts.size):
            run_indices = array_at(index_addresses[run], counts[run], cells)
            run_diffs = array_at(diff_addresses[run], counts[run], diffs)
            start = ends[0]
            for n in range(counts[run]):
                positions[np.uint64(start + n)] = places[run] * volume + run_indices[n]
                diffs[np.uint64(start + n)] = run_diffs[n]
            ends[0] += counts[run]
        return

    columns = shape[-1]
    cell_columns = cell_shape[-1]
    cells_in_a_row = (columns + cell_columns - 1) // cell_columns
    change = 0
    for run in range(counts.size):
        row_start = row_end = first_cell = row_in_cell = 0
        for index in array_at(index_addresses[run], counts[run], cells):
            if index >= row_end:
                row, _ = divide_by(index, columns)
                row_start = row * columns
                row_end = row_start + columns
                cell_row, row_in_cell, cell_height = _row_in_cell(row, shape, cell_shape)
                first_cell = cell_row * cells_in_a_row
                row_in_cell += places[run] * cell_height
            cell, column = divide_by(index - row_start, cell_columns)
            cell_width = smaller(cell_columns, columns - cell * cell_columns)
            cells[np.uint64(change)] = first_cell + cell
            unsorted[np.uint64(change)] = row_in_cell * cell_width + column
            ends[np.uint64(first_cell + cell)] += 1
            change += 1

    # Each count becomes the start of its cell, and filling the cell moves that to its end.
    total = 0
    for cell in range(ends.size):
        count = ends[cell]
        ends[cell] = total
        total += count
    change = 0
    for run in range(counts.size):
        for diff in array_at(diff_addresses[run], counts[run], diffs):
            cell = cells[np.uint64(change)]
            slot = ends[cell]
            ends[cell] = slot + 1
            positions[np.uint64(slot)] = unsorted[np.uint64(change)]
            diffs[np.uint64(slot)] = diff
            change += 1


@helper
def _row_in_cell(row: int, shape: np.ndarray, cell_shape: np.ndarray) -> tuple[int, int, int]:
    """The row of cells that a shard's row lies in, its row there, and those cells' rows."""
    cell_row = row_in_cell = 0
    cell_rows = cell_height = 1
    for axis in range(shape.size - 2, -1, -1):
        row, coordinate = divide(row, shape[axis])
        cell, offset = divide(coordinate, cell_shape[axis])
        cell_row += cell * cell_rows
        row_in_cell += offset * cell_height
        cell_rows *= divide(shape[axis] + cell_shape[axis] - 1, cell_shape[axis])[0]
        cell_height *= smaller(cell_shape[axis], shape[axis] - cell * cell_shape[axis])
    return cell_row, row_in_cell, cell_height


@Loop
def place_in_shards(
    tile_boxes: np.ndarray,
    tile_ends: np.ndarray,
    first_leaves: np.ndarray,
    end_leaves: np.ndarray,
    leaves: np.ndarray,
    positions: np.ndarray,
    tile_diffs: np.ndarray,
    first_holders: np.ndarray,
    holders: np.ndarray,
    boxes: np.ndarray,
    frames: np.ndarray,
    ranks: np.ndarray,
    shards: Output,
    ends: Output,
    indices: Output,
    diffs: Output,
) -> int:
    """Turns the changes of some tiles into a table, and returns the number of its runs.

    A change goes to every shard that holds its word. One whose diff is 0 is dropped. Whatever the
    positions are, every index that comes out lies in its shard.

    Args:
        tile_boxes: The box of each tile.
        tile_ends: The end of each tile's ``positions`` and ``tile_diffs``.
        first_leaves: Where each tile's leaves begin in ``leaves``.
        end_leaves: Where they end.
        first_holders: With the next four, as in ``Layout``.
        shards: Gets the shard of each run.
        ends: Gets the end of each run.
        indices: With ``diffs``, gets the changes. Both need one entry to spare.
    """
    runs = placed = 0
    for tile in range(tile_ends.size):
        end = tile_ends[tile - 1] if tile else 0
        volume = 1
        for axis in range(tile_boxes.shape[2]):
            volume *= tile_boxes[tile, LENGTH, axis]
        for place in range(end_leaves[tile] - first_leaves[tile]):
            leaf = leaves[first_leaves[tile] + place]
            start = end
            end = _first_from(positions, start, tile_ends[tile], (place + 1) * volume)
            for holder in range(first_holders[leaf], first_holders[leaf + 1]):
                shard = holders[holder]
                rank = ranks[shard]
                if not _intersect(tile_boxes, tile, boxes, shard, rank):
                    continue

                # Adding these to a row or a column of the tile gives that of the box, or the frame.
                last = rank - 1
                row_to_box = tile_boxes[tile, START, 0] - boxes[shard, START, 0]
                row_to_frame = tile_boxes[tile, START, 0] - frames[shard, START, 0]
                column_to_box = tile_boxes[tile, START, last] - boxes[shard, START, last]
                column_to_frame = tile_boxes[tile, START, last] - frames[shard, START, last]
                columns = tile_boxes[tile, LENGTH, last]
                box_rows = np.uint64(boxes[shard, LENGTH, 0])
                box_columns = np.uint64(boxes[shard, LENGTH, last])
                frame_columns = frames[shard, LENGTH, last]
                start_of_run = placed
                for change in range(start, end):
                    row, column = divide_by(positions[np.uint64(change)] - place * volume, columns)
                    if rank == 2:
                        is_here = np.uint64(row + row_to_box) < box_rows
                        row += row_to_frame
                    else:
                        is_here = np.bool_(move_row(row, rank, tile_boxes, tile, boxes, shard) >= 0)
                        row = move_row(row, rank, tile_boxes, tile, frames, shard)
                    is_here &= np.uint64(column + column_to_box) < box_columns
                    diff = tile_diffs[np.uint64(change)]
                    indices[np.uint64(placed)] = row * frame_columns + column + column_to_frame
                    diffs[np.uint64(placed)] = diff
                    # A branch would be mispredicted, so a change elsewhere is just overwritten.
                    placed += is_here & (diff != 0)
                if placed > start_of_run:
                    shards[runs] = shard
                    ends[runs] = placed
                    runs += 1
    return runs


@helper
def _first_from(positions: np.ndarray, low: int, high: int, wanted: int) -> int:
    """The first of the rising ``positions[low:high]`` that is at least ``wanted``."""
    while low < high:
        middle = (low + high) >> 1
        if positions[middle] < wanted:
            low = middle + 1
        else:
            high = middle
    return low


@helper
def _intersect(boxes: np.ndarray, box: int, others: np.ndarray, other: int, rank: int) -> bool:
    for axis in range(rank):
        offset = boxes[box, START, axis] - others[other, START, axis]
        if not -boxes[box, LENGTH, axis] < offset < others[other, LENGTH, axis]:
            return False
    return True
