"""A sender's copy of what its receivers hold, as words."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import jax
import numpy as np

from jaxrefit.arrays.host_views import LeafShards, Located, host_shards, locate
from jaxrefit.arrays.programs import words_program
from jaxrefit.arrays.sharding import ShardedSpec
from jaxrefit.arrays.transfers import from_shards
from jaxrefit.arrays.tree import Batch, Bundle, Tree
from jaxrefit.core import pool
from jaxrefit.core.boxes import box_at, boxes, host_zeros, slices
from jaxrefit.core.errors import InputError
from jaxrefit.core.mapped import MappedFiles
from jaxrefit.core.progress import progress
from jaxrefit.delta import anchors, devices, programs, warming
from jaxrefit.delta.diff import Diff
from jaxrefit.delta.non_finite import count_in_leaves
from jaxrefit.delta.reading import host_memory, is_in_host_memory, layout_of, leaf_sums, read_sums
from jaxrefit.delta.rounds import has_changes
from jaxrefit.replica.update import add_pieces
from jaxrefit.wire.layout import Layout
from jaxrefit.wire.tables import Runs, Table
from jaxrefit.wire.tiles import Tile

BASELINES = ("device", "host", "mmap")

_COPIED_AT_ONCE = 2**22


class WordCopy:
    """The words of a tree. They share no memory with the caller, who may donate or mutate its own.

    A ``"device"`` copy of leaves on an accelerator is sharded like them. Any other is in NumPy, an
    array for each shard, and the changes are added to it there. So it crosses to the devices once
    in a publish, and never comes back.

    Attributes:
        tree: The paths and specs, without leaves.
    """

    def __init__(self, kind: str, tree: Tree, files: MappedFiles | None = None) -> None:
        self.tree = tree.without_leaves()
        self._kind = kind
        self._zeros = (files or MappedFiles(None)).zeros if kind == "mmap" else host_zeros
        self._words: dict[int, Any] = {}  # For each leaf, a JAX array or its `LeafShards`.
        self._located: dict[tuple[int, ...], Located] = {}  # By the indices of a batch.
        for batch in tree.batches:
            self.store(batch, tree)

    @property
    def layout(self) -> Layout:
        return layout_of(self.tree.structure, self.tree.schema)

    def load(self, batch: Batch) -> list[jax.Array]:
        """A batch's words, on its devices."""
        leaves = batch.pick(self._words)
        if self._is_on_devices(batch):
            return leaves
        return cast(list[jax.Array], [from_shards(x, batch.spec.of_words) for x in leaves])

    def shards(self, batch: Batch) -> Sequence[LeafShards]:
        """The words of each shard of a batch's leaves, on the host."""
        leaves = batch.pick(self._words)
        return host_shards(leaves, batch.spec) if self._is_on_devices(batch) else leaves

    def locate(self, batch: Batch) -> Located:
        if self._is_on_devices(batch):
            return locate(batch.pick(self._words), batch.spec)
        if batch.indices not in self._located:
            self._located[batch.indices] = Located.of(self.shards(batch))
        return self._located[batch.indices]

    def words(self, index: int) -> np.ndarray:
        """All the words of one leaf, on the host. They may be the copy's own, so only read them."""
        spec = self.tree.specs[index]
        (shards,) = self.shards(Batch(spec, (index,), 0))
        if spec.shards == 1:
            return shards[0]
        words = np.empty(spec.word_shape, spec.word_dtype)
        for start, shard in zip(spec.starts.tolist(), shards, strict=True):
            words[slices(box_at(start, spec.shard_shape))] = shard
        return words

    def add(self, tables: Sequence[Table]) -> None:
        """See ``Shards.add``."""
        on_devices = [batch for batch in self.tree.batches if self._is_on_devices(batch)]
        if on_devices:
            runs = Runs.of(tables, "diffs")
            for batch in on_devices:
                if has_changes(batch, runs.shards):
                    self._keep(batch, devices.add(batch, batch.pick(self._words), runs))
        in_numpy = [batch for batch in self.tree.batches if not self._is_on_devices(batch)]
        memory = host_memory(self, in_numpy, self.layout)
        memory.add(memory.own_runs(tables) if on_devices else tables)

    def store(self, batch: Batch, tree: Tree) -> None:
        """Copies a batch in, over any words that it has. If that fails, those are lost."""
        spec = batch.spec
        if not self._belongs_on_devices(spec):
            self._store_shards(spec, dict(zip(batch.indices, tree.shards(batch), strict=True)))
        elif batch.indices[0] in self._words:
            self._keep(batch, programs.copy_program(spec)(self.load(batch), *tree.load(batch)))
        else:
            self._keep(batch, words_program(spec)(tree.load(batch)))

    def follow_specs(self, tree: Tree) -> None:
        """Moves each leaf to the sharding that it has in ``tree``."""
        if self.tree.specs == tree.specs:
            return
        for i, (old, new) in enumerate(zip(self.tree.specs, tree.specs, strict=True)):
            if old == new:
                continue
            if new.nbytes:
                words = self.words(i)
                shards = [words[slices(box_at(at, new.shard_shape))] for at in new.starts.tolist()]
                kept = self._words.pop(i)
                try:
                    self._store_shards(new, {i: shards})
                except BaseException:
                    self._words[i] = kept
                    raise
            specs = [*self.tree.specs[:i], new, *self.tree.specs[i + 1 :]]
            self.tree = Tree(tree.paths, specs, ())

    def _belongs_on_devices(self, spec: ShardedSpec) -> bool:
        return self._kind == "device" and not is_in_host_memory(spec)

    def _is_on_devices(self, batch: Batch) -> bool:
        return not isinstance(self._words[batch.indices[0]], list)

    def _keep(self, batch: Batch, words: Sequence[Any]) -> None:
        words[-1].block_until_ready()  # They all come from one program.
        self._words.update(zip(batch.indices, words, strict=True))

    def _store_shards(self, spec: ShardedSpec, leaves: Mapping[int, LeafShards]) -> None:
        """``store``, for some leaves' words on the host."""
        if self._belongs_on_devices(spec):
            for i, shards in leaves.items():
                self._words[i] = from_shards([shard.copy() for shard in shards], spec.of_words)
            return
        missing = [i for i in leaves if i not in self._words]
        if missing:
            self._located.clear()
            arrays = anchors.allocate(spec, len(missing), self._zeros)
            self._words.update(zip(missing, arrays, strict=True))

        pieces = [slices(box_at(*piece)) for piece in boxes(spec.shard_shape, _COPIED_AT_ONCE)]
        copies = []
        for i, shards in leaves.items():
            for target, source in zip(self._words[i], shards, strict=True):
                copies += [(target[piece], source[piece]) for piece in pieces]
        step = max(_COPIED_AT_ONCE // spec.shard_size, 1)
        firsts = range(0, len(copies), step)
        pool.run_together([functools.partial(_copy, copies[n : n + step]) for n in firsts])


class Baseline(WordCopy):
    """A publisher's copy of this process's share of the last version.

    Attributes:
        sums: The digest's sums that the leaves should have.
        non_finite: Each leaf's NaN and infinite elements, once ``tiles`` has counted them.
    """

    def __init__(self, kind: str, tree: Tree) -> None:
        super().__init__(kind, tree)
        self.sums = leaf_sums(self, self.tree)
        self.non_finite = np.zeros(len(self.sums), np.int64)
        self._is_warm = False

    def is_sound(self) -> bool:
        """Reads all the words, and tells whether they still have their sums."""
        return bool((leaf_sums(self, self.tree) == self.sums).all())

    def tiles(self) -> Iterator[Tile]:
        """The tiles of an anchor."""

        def jobs() -> Iterator[Any]:
            for batch in progress(self.tree.batches, "writing an anchor"):
                leaves = dict(zip(batch.indices, self.shards(batch), strict=True))
                for leaf, count in count_in_leaves(leaves, batch.spec.dtype).items():
                    self.non_finite[leaf] = count
                yield from anchors.whole_tiles(batch, leaves)

        return pool.run_in_order(jobs())

    def diff(self, tree: Tree, codec: str, *, detach: bool) -> Diff:
        """The changes from here to ``tree``. Once they are committed, ``advance`` follows them.

        ``detach`` is as in ``Diff.settle``.
        """
        self.follow_specs(tree)
        if not self._is_warm:  # Or the first change to some leaf would cause a pause, hours later.
            warming.compile_selecting(
                tree, self._kind, self.load if self._kind == "device" else None
            )
            self._is_warm = True
        only_copies = not detach and all(self._copies(tree, bundle) for bundle in tree.bundles)
        return Diff(self, self.sums, tree, codec, keeps_tables=not only_copies)

    def advance(self, diff: Diff) -> None:
        """Moves by the changes that were sent. If this raises, the baseline is of no use."""
        new = diff.new
        pieces = []
        whole = []
        for bundle in new.bundles:
            if self._copies(new, bundle):
                # JAX's arrays cannot have changed since they were read, and the next diff would
                # find a faulty copy. So this one needs no check of its own.
                for batch in filter(diff.has_changes, bundle.batches):
                    self.store(batch, new)
            else:
                pieces += diff.pieces(bundle)
                whole += [batch for batch in bundle.batches if batch in diff.whole]
        add_pieces(self, pieces)

        for batch in whole:
            if new.leaves:
                self.store(batch, new)
            else:
                self._store_shards(batch.spec, diff.whole[batch]())
            self._check_copy(batch, diff)
        self.sums = diff.sums
        self.non_finite = diff.non_finite(self.non_finite)

    def _copies(self, new: Tree, bundle: Bundle) -> bool:
        """Whether a bundle moves by a copy of ``new``, and not by its changes.

        An accelerator copies its weights sooner than the host can send their changes back.
        """
        return bool(new.leaves) and self._is_on_devices(bundle.batches[0]) and new.is_resident

    def _check_copy(self, batch: Batch, diff: Diff) -> None:
        """Checks that the words that were just copied in are the ones that were sent."""
        layout = self.layout
        sums = np.zeros((len(layout.shards), 2), np.uint32)
        if self._is_on_devices(batch):
            sums[batch.shards] = read_sums(self, [batch], layout)
        else:  # Whatever the leaves' platform, these words need not leave the host.
            shards = np.arange(batch.shards.start, batch.shards.stop)
            sums[shards] = host_memory(self, [batch], layout).sums(shards)
        leaves = list(batch.indices)
        if (layout.leaf_sums(sums)[leaves] != diff.sums[leaves]).any():
            raise InputError(
                "The weights changed while publish() read them, or export is not "
                "deterministic. The version is committed; the next one will be whole weights."
            )


def _copy(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> None:
    for target, source in pairs:
        target[...] = source
