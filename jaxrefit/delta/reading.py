"""Reading the words of a tree, wherever its leaves lie: their sums, and boxes of them."""

import os
import threading
import weakref
from bisect import bisect_right
from collections.abc import Sequence
from typing import Protocol

import jax
import numpy as np

from jaxrefit.arrays.digest import shard_sums
from jaxrefit.arrays.host_views import LeafShards, Located
from jaxrefit.arrays.sharding import ShardedSpec
from jaxrefit.arrays.tree import Batch, Bundle, Structure, Tree
from jaxrefit.core.boxes import Box
from jaxrefit.core.errors import check_choice
from jaxrefit.core.schema import Schema
from jaxrefit.replica.memory import HostMemory
from jaxrefit.wire.layout import Layout, Shard, replica_factor

_VARIABLE = "JAXREFIT_KERNELS"

_layouts: weakref.WeakKeyDictionary[Structure, dict[Schema, Layout]] = weakref.WeakKeyDictionary()


class Source(Protocol):
    """Weights that can be read a batch at a time: a ``Tree``, or a baseline."""

    def load(self, batch: Batch) -> list[jax.Array]:
        """A batch's leaves or their words, on its devices."""

    def shards(self, batch: Batch) -> Sequence[LeafShards]:
        """The words of each shard of each of its leaves, on the host."""

    def locate(self, batch: Batch) -> Located:
        """The same, by address."""


def is_in_host_memory(spec: ShardedSpec) -> bool:
    """Whether compiled loops read a leaf in place. Otherwise programs on its devices do.

    ``JAXREFIT_KERNELS=accelerator`` picks the programs for every JAX array.
    """
    chosen = os.environ.get(_VARIABLE)
    if chosen:
        check_choice(_VARIABLE, chosen, ["accelerator"])
    return spec.on_host or (spec.home.platform == "cpu" and not chosen)


def layout_of(structure: Structure, schema: Schema) -> Layout:
    """The shards of a tree that holds the leaves of ``schema``, numbered batch after batch.

    While the structure lives, equal arguments give the same object.
    """
    known = _layouts.setdefault(structure, {})
    if schema not in known:
        known[schema] = _new_layout(structure, schema)
    return known[schema]


def _new_layout(structure: Structure, schema: Schema) -> Layout:
    numbers = schema.match(structure.schema, "the schema").tolist()
    copies = np.bincount(numbers, minlength=len(schema.leaves)).tolist()  # A tied leaf has several.
    seen = [0] * len(schema.leaves)
    shards = []
    for batch in structure.batches:
        for leaf in batch.pick(numbers):
            factor_of_copy = replica_factor(seen[leaf], copies[leaf])
            seen[leaf] += 1
            for box, factor in zip(batch.spec.boxes, batch.spec.factors, strict=True):
                shards.append(Shard(leaf, box, box, factor * factor_of_copy % 2**32))
    return Layout(schema, shards)


def host_memory(source: Source, batches: Sequence[Batch], layout: Layout) -> HostMemory:
    """Some batches in host memory. Those that lie on an accelerator are copied there."""
    addresses = np.zeros(len(layout.shards), np.int64)
    owners = []
    for batch in batches:
        addresses[batch.shards], _, owner = source.locate(batch)
        owners.append(owner)
    return HostMemory(layout, addresses, owners)


def read_sums(source: Source, batches: Sequence[Batch], layout: Layout) -> np.ndarray:
    """Reads some batches of one spec in full, and returns their shards' sums, end to end."""
    spec = batches[0].spec
    if is_in_host_memory(spec):
        shards = np.r_[tuple(batch.shards for batch in batches)]
        return host_memory(source, batches, layout).sums(shards)
    return np.concatenate([shard_sums(source.load(batch), spec) for batch in batches])


def leaf_sums(source: Source, tree: Tree) -> np.ndarray:
    """Reads a source that is like ``tree`` in full, and returns the sums of its leaves."""
    layout = layout_of(tree.structure, tree.schema)
    sums = np.zeros((len(layout.shards), 2), np.uint32)
    for bundle in tree.bundles:
        sums[bundle.shards] = read_sums(source, bundle.batches, layout)
    return layout.leaf_sums(sums)


class BoxReader:
    """A ``ReadBox`` for a source. It keeps the last few bundles that were read in host memory."""

    def __init__(self, source: Source, bundles: Sequence[Bundle], layout: Layout) -> None:
        self._source = source
        self._bundles = bundles
        self._layout = layout
        self._ends = [bundle.shards.stop for bundle in bundles]
        self._memories: dict[frozenset[int], HostMemory] = {}
        self._lock = threading.Lock()

    def __call__(self, leaf: int, box: Box) -> tuple[np.ndarray, np.ndarray | None]:
        # The copies of a tied leaf may lie in different bundles.
        key = frozenset(bisect_right(self._ends, shard) for shard in self._layout.shards_of(leaf))
        with self._lock:
            if key not in self._memories:
                if len(self._memories) > 2:
                    del self._memories[next(iter(self._memories))]
                batches = [batch for number in key for batch in self._bundles[number].batches]
                self._memories[key] = host_memory(self._source, batches, self._layout)
            memory = self._memories[key]
        return memory.read_box(leaf, box)
