"""Selecting, checking and adding changes for leaves on accelerators, through ``programs``.

The devices do the work for each word. Only tables cross to the host and back.
"""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import jax
import numpy as np

from jaxrefit.arrays.digest import by_shard
from jaxrefit.arrays.programs import own_context
from jaxrefit.arrays.sharding import Array
from jaxrefit.arrays.tree import Batch, Bundle, Tree
from jaxrefit.delta import programs
from jaxrefit.delta.reading import Source
from jaxrefit.delta.rounds import round_rows, rounds_of
from jaxrefit.delta.selection import Findings, Selected
from jaxrefit.wire.layout import Layout
from jaxrefit.wire.tables import Runs, Table

T = TypeVar("T")


def select(
    bundles: Iterable[Bundle],
    old: Source,
    new: Tree,
    layout: Layout,
    is_whole: np.ndarray | None,
    findings: Findings,
) -> Iterator[Selected]:
    """Compares bundles on their devices. See ``diff.select``."""
    for bundle in bundles:
        for batch in bundle.batches:
            sides = old.load(batch), new.load(batch)
            yield from _select_in_batch(bundle, batch, sides, is_whole, findings)
            del sides


def _select_in_batch(
    bundle: Bundle,
    batch: Batch,
    sides: tuple[list[jax.Array], list[jax.Array]],
    is_whole: np.ndarray | None,
    findings: Findings,
) -> Iterator[Selected]:
    spec = batch.spec
    mark = programs.mark_program(spec)
    cursor = programs.first_cursor(spec, len(batch.indices))
    masks, ends, summary = mark(sides, cursor)
    totals = by_shard(*mark.fetch(summary))
    findings.new_sums[batch.shards] = totals[:, :2]
    findings.has_new_sums[batch.shards] = True
    findings.counts[batch.shards] = totals[:, 2]

    counts = findings.counts[batch.shards].reshape(-1, spec.shards)
    if is_whole is None:
        is_listed = 2 * counts.sum(axis=1) <= spec.shards * spec.shard_size
    else:
        is_listed = ~is_whole[list(batch.indices)]
    listed = counts * is_listed[:, None]  # [leaves, shards]
    findings.listed[batch.shards] = listed.reshape(-1)
    if not listed.any():
        return

    program = programs.select_program(spec)
    slots = programs.select_slots(spec)
    tables = _RoundTables(batch, listed, slots)

    def start_rounds(cursor: jax.Array) -> Iterator[list[jax.Array]]:
        """The last round also gives its cursor, which has the gains of them all."""
        for number in range(1, tables.rounds + 1):
            *results, cursor = program(sides, masks, ends, cursor)
            yield results if number < tables.rounds else [*results, cursor]

    for number, results in enumerate(_one_ahead(start_rounds(cursor))):
        indices, diffs, *last_cursors = program.fetch(*results)
        yield from tables.of_round(bundle, number, indices, diffs)

    gains = by_shard([programs.gains_in(own, spec) for own in last_cursors[0]])
    gains *= is_listed.repeat(spec.shards)[:, None]
    findings.gains[batch.shards] = gains[:, :2]
    findings.rises[batch.shards] = gains[:, 2].astype(np.int32)  # It may be negative.


class _RoundTables:
    """Turns the results of each round of a batch into one table for each shard.

    The runs of all the rounds are worked out at once, which takes far fewer calls of NumPy.

    Args:
        listed: ``[leaves, shards]``, how many changes the rounds will give in all.
    """

    def __init__(self, batch: Batch, listed: np.ndarray, slots: int) -> None:
        # A table's arrays must be contiguous, so from here on the leaves are the last axis.
        numbers = np.arange(batch.shards.start, batch.shards.stop).reshape(listed.shape).T.copy()
        listed = listed.T.copy()
        skipped = np.arange(0, listed.max(), slots)
        counts = np.minimum(np.maximum(listed - skipped[:, None, None], 0), slots)
        changes = counts.sum(axis=2)  # [rounds, shards]
        words = len(batch.indices) * batch.spec.shard_size

        self.rounds = skipped.size
        self._numbers = numbers
        self._starts = np.arange(len(batch.indices)) * slots
        self._ends = self._starts + counts
        self._has_empty_runs = (counts.min(axis=2) == 0).tolist()
        self._changes = changes.tolist()
        self._compared = (changes * (words / np.maximum(changes.sum(axis=0), 1))).tolist()

    def of_round(
        self, bundle: Bundle, number: int, indices: list[np.ndarray], diffs: list[np.ndarray]
    ) -> Iterator[Selected]:
        for shard, changes in enumerate(self._changes[number]):
            # A TPU's host copy need not be in row-major order, which `ravel` makes it.
            arrays = indices[shard].ravel(), diffs[shard].ravel()
            table = Table(self._numbers[shard], self._starts, self._ends[number, shard], *arrays)
            if self._has_empty_runs[number][shard]:
                table = table.only(table.counts > 0)
            yield Selected(bundle, shard, table, changes, self._compared[number][shard])


def check(batch: Batch, leaves: list[jax.Array], runs: Runs) -> np.ndarray:
    """What some runs of diffs would add to the sums of a batch's shards."""
    spec = batch.spec
    program = programs.check_program(spec)
    origins = program.origins()
    gains = np.zeros((len(leaves) * spec.shards, 2), np.uint32)
    rounds = rounds_of(batch, runs, programs.add_slots(spec))
    started = (program(leaves, *tables, origins) for tables in rounds)
    for result in _one_ahead(started):
        gains += by_shard(*program.fetch(result))
    return gains


def add(batch: Batch, leaves: list[Array], runs: Runs) -> list[Array]:
    """A batch's leaves, or their words, after some runs of diffs. It donates ``leaves``."""
    program = programs.add_program(batch.spec)
    for tables in rounds_of(batch, runs, programs.add_slots(batch.spec)):
        jax.block_until_ready(leaves[-1])  # Or all the rounds' arrays would pile up on the devices.
        leaves = program(leaves, *tables)
    return leaves


def _one_ahead(started: Iterable[T]) -> Iterator[T]:
    """Starts each round before it gives out the last, so that the devices and the host overlap."""
    waiting: list[T] = []
    for item in started:
        waiting.append(item)
        if len(waiting) > 1:
            yield waiting.pop(0)
    yield from waiting


def warm_up_selecting(batch: Batch, old: list[jax.Array], new: list[jax.Array]) -> None:
    """Compiles the programs of ``select``, by running them."""
    mark = programs.mark_program(batch.spec)
    cursor = programs.first_cursor(batch.spec, len(batch.indices))
    masks, ends, _ = mark((old, new), cursor)
    jax.block_until_ready(programs.select_program(batch.spec)((old, new), masks, ends, cursor))


def warm_up_writing(batch: Batch) -> None:
    """Compiles the programs of ``check`` and ``add``."""
    spec = batch.spec
    leaves = [spec.abstract()] * len(batch.indices)
    rows = round_rows(spec, len(leaves), programs.add_slots(spec))
    origin = ((len(spec.shard_shape),), np.dtype(np.uint32))
    programs.check_program(spec).compile(leaves, *rows, origin)
    programs.add_program(spec).compile(leaves, *rows)


def warm_up_baseline(batch: Batch, words: list[jax.Array], leaves: list[jax.Array]) -> None:
    """Compiles the two programs that move a baseline on the devices."""
    spec = batch.spec
    rows = round_rows(spec, len(words), programs.add_slots(spec))
    programs.add_program(spec).compile(words, *rows)
    with own_context(spec):
        programs.copy_program(spec).jitted.lower(words, tuple(leaves)).compile()
