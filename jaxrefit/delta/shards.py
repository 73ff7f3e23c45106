"""The leaves of a caller's tree, as the ``Shards`` that an update checks and writes."""

import contextlib
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrefit.arrays.host_views import Located, host_shards
from jaxrefit.arrays.programs import overwrite, values_program
from jaxrefit.arrays.sharding import Array, ShardedSpec, concrete_spec, spec_of, with_memory_layout
from jaxrefit.arrays.shares import held_share, holdings_of, placement, rejoin
from jaxrefit.arrays.transfers import from_shards
from jaxrefit.arrays.tree import Batch, Structure, Tree
from jaxrefit.arrays.weights import Flat, flatten
from jaxrefit.core import boxes, pool
from jaxrefit.core.boxes import Box
from jaxrefit.core.dtypes import DTYPE_NAMES, host_values
from jaxrefit.core.errors import CorruptError, PartialWriteError
from jaxrefit.core.paths import Path
from jaxrefit.core.progress import progress
from jaxrefit.core.schema import Schema
from jaxrefit.core.threads import deferring_interrupts
from jaxrefit.delta import anchors, cpu, devices, warming
from jaxrefit.delta.donation import donatable
from jaxrefit.delta.reading import BoxReader, host_memory, is_in_host_memory, layout_of, read_sums
from jaxrefit.delta.rounds import has_changes
from jaxrefit.replica.memory import HostMemory
from jaxrefit.replica.partition import Grid, Holding
from jaxrefit.replica.whole import WholeLeaves
from jaxrefit.wire.layout import Layout
from jaxrefit.wire.tables import Runs, Table


class Returned(NamedTuple):
    """What is known of the weights that a pull returned, so that the next need not read them.

    Attributes:
        leaves: A reference to each leaf whose memory nobody else can write to, and else None.
        structure: It keeps ``layout`` known.
    """

    paths: Sequence[tuple[Path, ...]]
    specs: Sequence[ShardedSpec]
    leaves: Sequence[weakref.ref[Any] | None]
    structure: Structure
    layout: Layout
    sums: np.ndarray


def tree_to_write(flat: Flat, processes: tuple[int, ...]) -> Tree:
    """The tree of some weights, which may be abstract, with each leaf's order in memory."""
    return _tree_of(flat, [None] * len(flat.leaves), allow_abstract=True, may_span=bool(processes))


class ArrayShards:
    """This process's shards of some JAX or NumPy weights that hold the leaves of ``schema``.

    Args:
        source: What ``schema`` describes, for errors.
        returned: What ``remember`` gave after the last pull.
        processes: Those that hold the weights, if there are several.
        warms_up: Whether a delta compiles every batch's programs, so that none compiles later.

    Attributes:
        numbers: The number in the schema of each of the tree's leaves.
        placement: A fingerprint of who holds what, on which the processes must agree.
    """

    def __init__(
        self,
        weights: Any,
        schema: Schema,
        source: str,
        *,
        donate: bool,
        allow_abstract: bool = False,
        returned: Returned | None = None,
        processes: tuple[int, ...] = (),
        warms_up: bool = False,
    ) -> None:
        self._flat = flatten(weights)
        self._processes = processes
        known = _known_specs(self._flat, returned)
        given = _tree_of(self._flat, known, allow_abstract=allow_abstract, may_span=bool(processes))
        self.numbers = schema.match(given.schema, source)
        self.placement = placement(given, processes)
        self.warms_up = warms_up
        self._specs = given.specs

        # `_leaves` is this process's share of the current leaves, and `_given` what it began as.
        share = held_share(given, processes)
        self._given = share.leaves
        self._leaves = list(share.leaves)
        self._tree = share.with_leaves(self._leaves)
        self.layout = layout_of(self._tree.structure, schema)
        self.is_blank = jax.ShapeDtypeStruct in set(map(type, self._leaves))
        self._built: dict[int, Array] = {}
        self._reader = self._new_reader()

        # A *private* leaf is a JAX array whose memory nobody else can write to.
        self._is_private = [False] * len(known)
        self.sums = np.zeros((len(self.layout.shards), 2), np.uint32)
        if returned is not None and returned.layout is self.layout:
            self._is_private = [spec is not None for spec in known]
            self.sums = returned.sums.copy()
        if not self.is_blank:
            self._read_sums([x for x in self._tree.batches if not all(x.pick(self._is_private))])

        self._donate = donate
        self._has_donated = False
        self._is_consumable = self._donatable() if donate else [False] * len(known)

    def recount(self) -> None:
        self._built = {}
        if not self.is_blank:
            self._read_sums(self._tree.batches)

    def grid(self, leaf: int) -> Grid | None:
        if not self._processes:
            return None
        copies = np.flatnonzero(self.numbers == leaf).tolist()
        return _grid(tuple(self._specs[i] for i in copies), self._processes)

    def read_box(self, leaf: int, box: Box) -> tuple[np.ndarray, np.ndarray | None]:
        return self._reader(leaf, box)

    def check(self, tables: Sequence[Table]) -> np.ndarray:
        if self.warms_up:
            warming.compile_writing(self._tree, donate=self._donate)
            self.warms_up = False
        gains = np.zeros_like(self.sums)
        if not tables:
            return gains
        in_host_memory, on_devices = self._touched(tables)
        memory = host_memory(self._tree, in_host_memory, self.layout)
        gains += memory.check(memory.own_runs(tables))
        if on_devices:
            runs = Runs.of(tables, "diffs")
            for batch in on_devices:
                gains[batch.shards] = devices.check(batch, self._tree.load(batch), runs)
        return gains

    def stage(self, whole: WholeLeaves) -> np.ndarray:
        sums = np.zeros_like(self.sums)
        self._built = {}
        for batch in progress(self._tree.batches, "checking an anchor", verbose=whole.is_anchor):
            built = self._build(whole, batch)
            if built:
                sums[batch.shards] = self._sums_with(built, batch)
                # A leaf that will replace a donated one is built again then, so that the weights
                # are never held twice.
                self._built |= {i: leaf for i, leaf in built.items() if not self._is_consumable[i]}
            del built
        return sums

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Ctrl-C waits until donated weights are whole again."""
        self._reader = self._new_reader()  # The old one may hold copies of the old words.
        # From here the other processes donate their shards, whatever befalls this one.
        self._has_donated |= self._donate and bool(self._processes)
        with deferring_interrupts(self._donate):
            yield

    def add(self, tables: Sequence[Table]) -> None:
        in_host_memory, on_devices = self._touched(tables)
        for batch in in_host_memory:
            if batch.spec.on_host:
                self._add_to_numpy(batch, tables)

        # Every batch is started before the first is waited for, so devices and host overlap.
        on_cpu = [batch for batch in in_host_memory if not batch.spec.on_host]
        started = []
        try:
            if on_cpu:
                runs = Runs.of(self._with_new_words(tables, on_cpu), "words")
                for batch in on_cpu:
                    started.append((batch, cpu.set_words(batch, self._writable(batch), runs)))
            if on_devices:
                runs = Runs.of(tables, "diffs")
                for batch in on_devices:
                    started.append((batch, devices.add(batch, self._writable(batch), runs)))
        finally:
            for batch, leaves in started:
                jax.block_until_ready(leaves)  # A leaf that a device failed to write is lost.
                for i, leaf in zip(batch.indices, leaves, strict=True):
                    self._replace(i, leaf)

    def put(self, whole: WholeLeaves, sums: np.ndarray) -> None:
        for batch in progress(self._tree.batches, "loading an anchor", verbose=whole.is_anchor):
            rebuilt = self._build(whole, batch)
            if rebuilt:
                found = self._sums_with(self._built | rebuilt, batch)
                is_rebuilt = np.repeat([i in rebuilt for i in batch.indices], batch.spec.shards)
                if (found != sums[batch.shards])[is_rebuilt].any():
                    raise CorruptError("Whole tiles gave other words when they were read again.")
            for i in batch.indices:
                if i in self._built:
                    self._replace(i, self._built.pop(i))
                elif i in rebuilt:
                    self._note_donation([i])
                    self._replace(i, overwrite(self._leaves[i], rebuilt.pop(i), batch.spec))
        if self.is_blank:
            for i, spec in enumerate(self._tree.specs):
                if isinstance(self._leaves[i], jax.ShapeDtypeStruct):  # No batch has an empty leaf.
                    self._leaves[i] = from_shards(anchors.allocate(spec, 1)[0], spec)
            self.is_blank = False

    def result(self) -> tuple[Any, Returned]:
        """The leaves in the caller's kind of tree, and what the next pull can know of them.

        A module is updated now.
        """
        leaves = list(self._flat.leaves)
        references: list[weakref.ref[Any] | None] = [None] * len(leaves)
        with deferring_interrupts(self._has_donated):
            for i, leaf in enumerate(self._leaves):
                if leaf is not self._given[i]:
                    leaves[i] = rejoin(leaf, self._specs[i])
                elif isinstance(leaf, np.ndarray) and not self._donate:
                    # Donating a shared NumPy array later would overwrite the caller's.
                    leaves[i] = leaf.copy()
                if self._is_private[i]:
                    references[i] = weakref.ref(leaves[i])
            returned = Returned(
                self._flat.paths,
                self._specs,
                references,
                self._tree.structure,
                self.layout,
                self.sums,
            )
            return self._flat.rebuild(leaves), returned

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """If a failure or an interrupt follows a donation, hands over the leaves that survive."""
        try:
            yield
        except BaseException as error:
            if not self._has_donated:
                raise
            for i, leaf in enumerate(self._leaves):
                if isinstance(leaf, jax.Array) and leaf.is_deleted():
                    self._leaves[i] = self._tree.specs[i].abstract()
            weights, _ = self.result()
            if not isinstance(error, Exception):
                error.weights = weights  # type: ignore[attr-defined]
                error.add_note("The weights were donated. This exception's .weights replace them.")
                raise
            raise PartialWriteError(
                f"The weights were donated and written to before this failure: {error}\n"
                "Do not serve them. Pass this error's .weights to Subscriber.pull to repair them.",
                weights,
            ) from error

    def _new_reader(self) -> BoxReader:
        return BoxReader(self._tree, self._tree.bundles, self.layout)

    def _read_sums(self, batches: Sequence[Batch]) -> None:
        for batch in batches:
            self.sums[batch.shards] = read_sums(self._tree, [batch], self.layout)

    def _donatable(self) -> list[bool]:
        others = [x for x in self._flat.others if _is_plain_array(x)]
        are_private = all(self._is_private)
        if are_private and not others:
            return list(self._is_private)
        sums = None
        if not (self.is_blank or self._processes):
            sums = self.layout.leaf_sums(self.sums)[self.numbers]
        free = donatable([*self._flat.leaves, *others], own_buffers=are_private, sums=sums)
        return free[: len(self._leaves)]

    def _touched(self, tables: Sequence[Table]) -> tuple[list[Batch], list[Batch]]:
        """The batches that some tables change: those in host memory, and those on accelerators."""
        runs_by_shard = np.bincount(np.concatenate([table.shards for table in tables]))
        shards = np.flatnonzero(runs_by_shard)
        in_host_memory: list[Batch] = []
        on_devices: list[Batch] = []
        for batch in self._tree.batches:
            if has_changes(batch, shards):
                (in_host_memory if is_in_host_memory(batch.spec) else on_devices).append(batch)
        return in_host_memory, on_devices

    def _with_new_words(self, tables: Sequence[Table], batches: Sequence[Batch]) -> list[Table]:
        """The runs for some batches on CPU, each with its new words. ``check`` has found most."""
        if all(table.words is not None for table in tables):
            return list(tables)
        memory = host_memory(self._tree, batches, self.layout)
        own = memory.own_runs(tables)
        pool.run_together([functools.partial(memory.find_new_words, table) for table in own])
        return own

    def _add_to_numpy(self, batch: Batch, tables: Sequence[Table]) -> None:
        spec = batch.spec
        leaves = []
        for i in batch.indices:
            leaves.append(self._leaves[i] if self._is_consumable[i] else self._leaves[i].copy())
        self._note_donation(batch.indices)
        shards = host_shards(leaves, spec)
        addresses = np.zeros(len(self.layout.shards), np.int64)
        addresses[batch.shards] = Located.of(shards).addresses
        memory = HostMemory(self.layout, addresses, shards)
        memory.add(memory.own_runs(tables))
        for i, (words,) in zip(batch.indices, shards, strict=True):
            self._replace(i, host_values(words, spec.shape, spec.dtype))

    def _writable(self, batch: Batch) -> list[Array]:
        """A batch's JAX leaves, or copies of them if they may not be donated."""
        leaves = batch.pick(self._leaves)
        if not all(batch.pick(self._is_consumable)):
            return values_program(batch.spec)(leaves)
        self._note_donation(batch.indices)
        return leaves

    def _build(self, whole: WholeLeaves, batch: Batch) -> dict[int, Array]:
        """Makes those of a batch's leaves that come whole and are not made yet."""
        spec = batch.spec
        rows = []
        for row, i in enumerate(batch.indices):
            if self.numbers[i] in whole.leaves and i not in self._built:
                rows.append(row)
        if not rows:
            return {}
        leaves = dict(zip(rows, anchors.allocate(spec, len(rows)), strict=True))
        frames: dict[int, np.ndarray] = {}
        for row, shards in leaves.items():
            frames.update(enumerate(shards, batch.shards.start + row * spec.shards))
        whole.decode_into(frames, shows_progress=False)
        built = {}
        for row, shards in leaves.items():
            leaf = from_shards(shards, spec)
            if spec.memory_layout is not None:
                (leaf,) = values_program(spec)([leaf])
            built[batch.indices[row]] = leaf
        return built

    def _sums_with(self, built: dict[int, Array], batch: Batch) -> np.ndarray:
        """The sums that a batch's shards would have with some leaves replaced."""
        leaves = {i: built.get(i, self._leaves[i]) for i in batch.indices}
        return read_sums(self._tree.with_leaves(leaves), [batch], self.layout)

    def _replace(self, index: int, leaf: Array) -> None:
        old = self._leaves[index]
        self._leaves[index] = leaf
        if self._is_consumable[index] and not isinstance(old, np.ndarray):
            is_given = old is self._given[index]
            self._has_donated |= is_given
            old.delete()
            # A share has the buffers of the caller's array, and they last as long as either does.
            if is_given and self._processes:
                self._flat.leaves[index].delete()
        self._is_consumable[index] = True
        self._is_private[index] = not isinstance(leaf, np.ndarray)

    def _note_donation(self, indices: Sequence[int]) -> None:
        if not self._has_donated:
            untouched = [i for i in indices if self._leaves[i] is self._given[i]]
            self._has_donated = any(self._is_consumable[i] for i in untouched)


def _known_specs(flat: Flat, returned: Returned | None) -> list[ShardedSpec | None]:
    """The spec of each leaf that is still the very array that the last pull returned."""
    known: list[ShardedSpec | None] = [None] * len(flat.leaves)
    if returned is not None and returned.paths == flat.paths:
        for i, (leaf, reference) in enumerate(zip(flat.leaves, returned.leaves, strict=True)):
            is_same = reference is not None and leaf is not None and reference() is leaf
            if is_same and not leaf.is_deleted():
                known[i] = returned.specs[i]
    return known


def _tree_of(
    flat: Flat, known: Sequence[ShardedSpec | None], *, allow_abstract: bool, may_span: bool
) -> Tree:
    describe = spec_of if allow_abstract else concrete_spec
    specs = []
    for leaf, paths, spec in zip(flat.leaves, flat.paths, known, strict=True):
        if spec is None:
            spec = with_memory_layout(describe(leaf, paths[0], may_span=may_span), leaf)
        specs.append(spec)
    return Tree(flat.paths, specs, flat.leaves)


@functools.lru_cache(maxsize=1024)
def _grid(copies: tuple[ShardedSpec, ...], processes: tuple[int, ...]) -> Grid:
    holdings = [Holding(*x) for spec in copies for x in holdings_of(spec, processes)]
    return Grid.of(boxes.whole(copies[0].word_shape), tuple(holdings))


def _is_plain_array(value: Any) -> bool:
    if isinstance(value, jax.Array):
        return value.dtype in DTYPE_NAMES and not value.is_deleted()
    return isinstance(value, np.ndarray)
