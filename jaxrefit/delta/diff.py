"""The sender's side of a delta: from two states of a tree to a stream of tiles."""

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from jaxrefit.arrays.host_views import LeafShards
from jaxrefit.arrays.tree import Batch, Bundle, Tree
from jaxrefit.core import pool
from jaxrefit.core.errors import MismatchError
from jaxrefit.core.paths import format_path
from jaxrefit.core.spool import Spool
from jaxrefit.delta import cpu, devices
from jaxrefit.delta.anchors import whole_tiles
from jaxrefit.delta.non_finite import count_in_leaves
from jaxrefit.delta.reading import BoxReader, Source, is_in_host_memory, layout_of, read_sums
from jaxrefit.delta.selection import Findings, Selected
from jaxrefit.replica.update import Piece
from jaxrefit.wire import packing
from jaxrefit.wire.compact import encoding
from jaxrefit.wire.layout import Layout
from jaxrefit.wire.tables import Table
from jaxrefit.wire.tiles import Tile

_FEWEST_CHANGES_TO_CUT = 2**16  # Fewer take about 100 kB, which any reader may as well download.


def select(
    bundles: Iterable[Bundle],
    old: Source,
    new: Tree,
    layout: Layout,
    is_whole: np.ndarray | None,
    findings: Findings,
) -> Generator[Selected, None, None]:
    """Compares some bundles, one after another, and adds what it learns to ``findings``.

    Args:
        is_whole: For each leaf, whether to only count its changes. With None, they may be left out
            wherever over half of the words differ.
    """
    for on_host, alike in itertools.groupby(bundles, lambda x: is_in_host_memory(x.spec)):
        platform_select = cpu.select if on_host else devices.select
        yield from platform_select(list(alike), old, new, layout, is_whole, findings)


@dataclass
class _Waiting:
    """Tables for the same shard of a bundle's leaves, which will share tiles."""

    tables: list[Table] = field(default_factory=list)
    changes: int = 0
    compared: float = 0


class _Packed(NamedTuple):
    """The job that packs some tables, and those tables if there is room to keep them."""

    job: Future[list[Tile]]
    changes: int
    tables: list[Table] | None


class Diff:
    """The changes from ``old``, whose leaves have ``old_sums``, to the tree ``new``.

    Making it reads the weights, while the pool packs what has been read. Then call ``settle``, take
    the ``tiles``, and close it. If the tree is one process's share, so is all of this.

    Args:
        keeps_tables: Whether to keep the tables after they are packed, as far as memory allows.
            Then the changes that ``pieces`` gives need not be unpacked again.

    Attributes:
        counts: The words that changed in each leaf.
        sums: After ``settle``, the digest's sums of ``new``.
        whole: After ``settle``, each batch that has whole leaves, with a function for their words.
    """

    def __init__(
        self,
        old: Source,
        old_sums: np.ndarray,
        new: Tree,
        codec: str,
        *,
        keeps_tables: bool = False,
    ) -> None:
        self.new = new
        self.sums = old_sums
        self.whole: dict[Batch, Callable[[], dict[int, LeafShards]]] = {}
        self._old = old
        self._codec = codec
        self._layout = layout_of(new.structure, new.schema)
        self._findings = Findings(len(self._layout.shards))
        self._spool = Spool(max(new.nbytes // 20, 2**18))
        self._packed: dict[Bundle, list[_Packed]] = {}
        self._room_for_tables = max(new.nbytes // 16, 2**20) if keeps_tables else 0
        self._backlog: deque[tuple[Future[list[Tile]], int]] = deque()
        self._backlog_bytes = 0
        self._non_finite_of_whole: dict[int, int] = {}
        try:
            # Large leaves come first, since they are few to locate before the threads can start.
            # That also leaves little to pack when the comparing ends.
            self._compare(sorted(new.bundles, key=lambda bundle: -bundle.spec.nbytes), None)
        except BaseException:
            self.close()
            raise

    @property
    def counts(self) -> np.ndarray:
        counts = np.zeros(len(self.sums), np.int64)
        np.add.at(counts, self._layout.leaves, self._findings.counts)
        return counts

    @property
    def changed(self) -> int:
        """The elements that changed."""
        return sum(
            int(self._findings.counts[bundle.shards].sum()) // bundle.spec.words_per_element
            for bundle in self._packed
        )

    def settle(self, all_counts: np.ndarray, *, reads_in_full: bool, detach: bool) -> None:
        """Decides which leaves go whole, from ``counts`` added up over all the processes.

        Args:
            reads_in_full: Whether to check the changes against the sums of the new weights also in
                host memory, where that takes another pass. On accelerators they always are.
            detach: Whether the new weights must not be read after this.

        Raises:
            MismatchError: If the changes do not add up to the new weights.
        """
        findings = self._findings
        # Up to half, gaps and diffs are smaller than the leaf, even random ones.
        is_whole = 2 * all_counts > self.new.schema.words
        is_whole_shard = is_whole[self._layout.leaves]

        # The first pass saw a leaf a piece at a time, and may have guessed wrong.
        is_wrong = findings.is_miscounted | (findings.listed != findings.counts * ~is_whole_shard)
        self._compare([x for x in self.new.bundles if is_wrong[x.shards].any()], is_whole)

        for bundle in self.new.bundles:
            is_wanted = reads_in_full or is_whole_shard[bundle.shards].any()
            if is_wanted and not findings.has_new_sums[bundle.shards].all():
                findings.new_sums[bundle.shards] = read_sums(self.new, bundle.batches, self._layout)
                findings.has_new_sums[bundle.shards] = True
        self._add_up(is_whole)

        for batch in self.new.batches:
            if is_whole_shard[batch.shards].any():
                self._send_whole(batch, np.flatnonzero(batch.pick(is_whole)).tolist(), detach)
        if detach:
            self.new = self.new.without_leaves()

    def tiles(self) -> Iterator[Tile]:
        """What to send. Each tile comes as soon as it is packed."""
        packed = itertools.chain.from_iterable(self._packed.values())
        sparse = (tile for job, _, _ in packed for tile in job.result())
        yield from self._compacted(sparse) if self._codec == "compact" else sparse
        for batch, read in self.whole.items():
            leaves = read()
            self._non_finite_of_whole |= count_in_leaves(leaves, batch.spec.dtype)
            yield from pool.run_in_order(whole_tiles(batch, leaves))
            del leaves

    def non_finite(self, before: np.ndarray) -> np.ndarray:
        """After ``tiles``, each leaf's NaN and infinite elements, given those of the old leaves."""
        after = before.copy()
        np.add.at(after, self._layout.leaves, self._findings.rises)
        for leaf, count in self._non_finite_of_whole.items():
            after[leaf] = count
        return after

    def has_changes(self, batch: Batch) -> bool:
        return batch in self.whole or bool(self._findings.counts[batch.shards].any())

    def pieces(self, bundle: Bundle) -> list[Piece]:
        """A bundle's changes, in the form in which an update writes them."""
        return [Piece(job.result(), count, tables) for job, count, tables in self._packed[bundle]]

    def close(self) -> None:
        pool.cancel(job for job, _ in self._backlog)
        self._spool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _compare(self, bundles: Sequence[Bundle], is_whole: np.ndarray | None) -> None:
        """Selects the changes of some bundles, in place of any so far, and starts to pack them."""
        for bundle in bundles:
            pool.cancel(packed.job for packed in self._packed.get(bundle, ()))
            self._packed[bundle] = []
            self._findings.clear(bundle.shards)

        # If this fails, closing it waits for the jobs that still read the caller's weights.
        selected = select(bundles, self._old, self.new, self._layout, is_whole, self._findings)
        with contextlib.closing(selected):
            for bundle, own in itertools.groupby(selected, lambda some: some.bundle):
                self._pack_bundle(bundle, own)

    def _pack_bundle(self, bundle: Bundle, selected: Iterable[Selected]) -> None:
        by_shard: dict[int, _Waiting] = {}
        for _, shard, table, changes, compared in selected:
            waiting = by_shard.setdefault(shard, _Waiting())
            waiting.compared += compared
            if changes:
                waiting.tables.append(table)
                waiting.changes += changes
            if waiting.changes >= _changes_at_once(bundle):
                self._pack(bundle, by_shard.pop(shard))
        for waiting in by_shard.values():
            if waiting.changes:
                self._pack(bundle, waiting)

    def _pack(self, bundle: Bundle, waiting: _Waiting) -> None:
        density = waiting.changes / waiting.compared
        expected_changes = density * bundle.words
        is_cut = expected_changes >= _FEWEST_CHANGES_TO_CUT
        # Planning is many small calls of NumPy. On the pool, each job would find their code evicted
        # from the processor's cache, and so would hold the GIL for longer.
        plan = packing.plan(waiting.tables, self._layout, density if is_cut else None)

        def pack() -> list[Tile]:
            tiles = packing.pack(plan)
            if self._spool.reserve(sum(tile.size for tile in tiles)):
                return tiles
            return [tile.spooled(self._spool) for tile in tiles]

        nbytes = sum(table.nbytes for table in waiting.tables)
        self._wait_for_room(nbytes)
        job = pool.submit(pack)
        self._backlog.append((job, nbytes))
        self._room_for_tables -= nbytes
        tables = waiting.tables if self._room_for_tables >= 0 else None
        self._packed[bundle].append(_Packed(job, waiting.changes, tables))

    def _wait_for_room(self, nbytes: int) -> None:
        """Tables that wait to be packed may take a sixteenth of the weights' size."""
        self._backlog_bytes += nbytes
        while self._backlog:
            job, size = self._backlog[0]
            if not job.done() and self._backlog_bytes <= max(self.new.nbytes // 16, 2**20):
                return
            if not job.cancelled():
                job.result()
            self._backlog.popleft()
            self._backlog_bytes -= size

    def _add_up(self, is_whole: np.ndarray) -> None:
        """Finds the new sums from the changes, and compares them with those that were read."""
        layout = self._layout
        self.sums = self.sums + layout.leaf_sums(self._findings.gains)
        read = layout.leaf_sums(self._findings.new_sums)
        self.sums[is_whole] = read[is_whole]
        leaves = layout.leaves[self._findings.has_new_sums]
        wrong = leaves[(self.sums[leaves] != read[leaves]).any(axis=1)]
        if wrong.size:
            name = format_path(self.new.paths[wrong[0]][0])
            raise MismatchError(
                f"{name}: the changes that were found do not add up to the new weights, so nothing "
                "was sent. A device overlooked a change, memory was damaged, or the weights "
                "changed while they were read. Run `jaxrefit check-device` on this host. A "
                "Publisher's next version will be whole weights."
            )

    def _send_whole(self, batch: Batch, members: list[int], detach: bool) -> None:
        new = self.new
        leaves = [batch.indices[member] for member in members]

        def read() -> dict[int, LeafShards]:
            return dict(zip(leaves, new.shards(batch, members), strict=True))

        def read_copies() -> dict[int, LeafShards]:
            return {leaf: [load() for load in loads] for leaf, loads in copies.items()}

        copies = {}
        if detach:
            for leaf, shards in read().items():
                copies[leaf] = [self._spool.keep(shard.copy()) for shard in shards]
        self.whole[batch] = read_copies if detach else read

    def _compacted(self, tiles: Iterable[Tile]) -> Iterator[Tile]:
        """Codes each ``fast`` tile as ranks too, and gives whichever is smaller."""
        read = BoxReader(self._old, self.new.bundles, self._layout)

        def run(tile: Tile, job: Callable[[], Tile] | None) -> tuple[Tile, Tile | None]:
            return tile, None if job is None else job()

        def jobs() -> Iterator[Callable[[], tuple[Tile, Tile | None]]]:
            for tile in tiles:
                dtype = self.new.specs[tile.region.leaves[0]].dtype
                # A last job that does nothing marks the end of this tile's results.
                for job in [*encoding.ranking_jobs(tile, dtype, read), None]:
                    yield functools.partial(run, tile, job)

        ranked: list[Tile] = []
        for tile, result in pool.run_in_order(jobs(), spare=pool.THREADS + 4):
            if result is None:
                yield from encoding.smaller(tile, ranked)
                ranked = []
            else:
                ranked.append(result)


def _changes_at_once(bundle: Bundle) -> int:
    """About how many changes are packed together. Each takes some 30 bytes of temporaries."""
    return min(max(bundle.budget // 128, 2**17), 2**20)
