"""The sender's side of a delta: from two states of a tree to a stream of tiles."""

import math
from collections.abc import Callable, Iterator

import jax
import numpy as np

from jaxrefit.core.batches import Batch
from jaxrefit.core.digest import leaf_sums
from jaxrefit.core.tree import Tree
from jaxrefit.delta import kernels, whole
from jaxrefit.delta.diff import Diff, chunk_size
from jaxrefit.delta.patch import Patch
from jaxrefit.delta.spool import Spool
from jaxrefit.delta.tiles import Box, Tile


class Encoder:
    """Diffs a tree against the leaves that ``load_old`` gives, one batch at a time.

    The attributes are complete once ``tiles`` is exhausted. If the tree is one process's share,
    ``elsewhere`` has the words of each leaf that changed in the other shares.

    Attributes:
        sums: The digest's sums for the tree, moved on from those of the old leaves.
        changed: The number of changed elements.
        patches: With a ``spool``, what turns each old leaf that is not sent whole into the new one.
        resent: The batches that have a leaf sent whole.
    """

    def __init__(
        self,
        load_old: Callable[[Batch], list[jax.Array]],
        old_sums: np.ndarray,
        spool: Spool | None = None,
        elsewhere: np.ndarray | None = None,
    ) -> None:
        self._elsewhere = np.zeros(len(old_sums), np.int64) if elsewhere is None else elsewhere
        self._load_old, self._spool = load_old, spool
        self.sums = old_sums.copy()
        self.changed = 0
        self.patches: list[Callable[[], Patch]] = []
        self.resent: list[Batch] = []

    def tiles(self, new: Tree) -> Iterator[Tile]:
        packer = _Packer(chunk_size(new.scratch_bytes))
        for batch in new.batches:
            yield from self._encode(batch, new.load(batch), packer)
        yield from packer.flush()

    def _encode(self, batch: Batch, new: list[jax.Array], packer: "_Packer") -> Iterator[Tile]:
        layout = batch.layout
        diff = Diff(batch, self._load_old(batch), new)
        self.changed += diff.changed
        # Up to half, gaps and steps are smaller than the leaf even if the steps are random.
        changes = diff.counts.sum(axis=0) + self._elsewhere[list(batch.indices)]
        dense = 2 * changes > math.prod(layout.leaf_word_shape)
        for patch, old in diff.chunks(skip=dense):
            if not old.size:
                continue
            yield from packer.add(patch)
            patch.add_to_sums(self.sums, old)
            if self._spool is not None:
                self.patches.append(patch.keep(self._spool))
        del diff
        if dense.any():
            self.resent.append(batch)
            words = kernels.words_program(layout)(new)
            members = np.flatnonzero(dense)
            leaves = np.array(batch.indices)[members].tolist()
            self.sums[leaves] = leaf_sums(words, layout)[members]
            yield from whole.cut(batch, {i: words[m] for i, m in zip(leaves, members, strict=True)})


class _Packer:
    """Joins patches of one layout into one tile for each shard.

    A tile for each leaf would spend a tenth of a typical delta on Huffman tables and index rows.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._patches: list[Patch] = []

    def add(self, patch: Patch) -> Iterator[Tile]:
        if self._patches:
            last = self._patches[-1].batch
            size = sum(len(p.steps) for p in (*self._patches, patch))
            if last is patch.batch or last.layout != patch.batch.layout or size > self._limit:
                yield from self.flush()
        self._patches.append(patch)

    def flush(self) -> Iterator[Tile]:
        patches, self._patches = self._patches, []
        if not patches:
            return
        layout = patches[0].batch.layout
        leaves = np.concatenate([patch.batch.indices for patch in patches])
        counts = np.concatenate([patch.counts for patch in patches], axis=1)
        cuts = [np.cumsum(patch.counts.sum(axis=1))[:-1] for patch in patches]
        positions = [np.split(p.positions, cut) for p, cut in zip(patches, cuts, strict=True)]
        steps = [np.split(p.steps, cut) for p, cut in zip(patches, cuts, strict=True)]
        for shard in np.flatnonzero(counts.any(axis=1)):
            touched = np.flatnonzero(counts[shard])
            origins = np.repeat(np.arange(touched.size) * layout.shard_size, counts[shard, touched])
            start = tuple(layout.origins[shard].tolist())
            yield Tile.of_changes(
                Box(tuple(leaves[touched].tolist()), start, layout.shard_shape),
                origins + np.concatenate([pieces[shard] for pieces in positions]),
                np.concatenate([pieces[shard] for pieces in steps]),
            )
