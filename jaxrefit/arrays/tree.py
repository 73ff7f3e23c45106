"""Weights made ready for device work: checked, named and batched."""

import functools
import itertools
import math
import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import numpy as np

from jaxrefit.arrays.host_views import LeafShards, Located, host_shards, locate
from jaxrefit.arrays.sharding import Array, ShardedSpec, concrete_spec, spec_of
from jaxrefit.arrays.transfers import to_device
from jaxrefit.arrays.weights import Flat
from jaxrefit.core.errors import MismatchError
from jaxrefit.core.paths import Path, format_path
from jaxrefit.core.schema import LeafInfo, Schema

T = TypeVar("T")

# A program is unrolled over its leaves, so these bound its compile time. The second is for a spec
# of thousands of leaves, where the fixed cost of each call would be most of the work.
_MAX_LEAVES, _MAX_LEAVES_OF_MANY = 32, 80
_BUNDLE_BYTES = 2**28


@dataclass(frozen=True, eq=False)
class Batch:
    """Leaves of one spec that go through a program together.

    Attributes:
        indices: Those of the leaves in the tree.
        budget: The scratch memory, in bytes, that the program should stay within.
        first_shard: A tree's shards are numbered batch after batch, and leaf after leaf.
    """

    spec: ShardedSpec
    indices: tuple[int, ...]
    budget: int
    first_shard: int = 0

    @property
    def nbytes(self) -> int:
        return self.spec.nbytes * len(self.indices)

    @functools.cached_property
    def shards(self) -> slice:
        """The numbers of its shards."""
        return slice(self.first_shard, self.first_shard + len(self.indices) * self.spec.shards)

    def pick(self, by_leaf: Sequence[T] | Mapping[int, T] | np.ndarray) -> list[T]:
        return [by_leaf[i] for i in self.indices]


@dataclass(frozen=True, eq=False)
class Bundle:
    """Consecutive batches of one spec, whose changes share tiles.

    A tile for each batch would spend much of a sparse delta on Huffman tables and on the index.
    """

    batches: tuple[Batch, ...]

    @property
    def spec(self) -> ShardedSpec:
        return self.batches[0].spec

    @property
    def budget(self) -> int:
        return self.batches[0].budget

    @property
    def shards(self) -> slice:
        return slice(self.batches[0].shards.start, self.batches[-1].shards.stop)

    @property
    def words(self) -> int:
        return len(self.indices) * self.spec.shards * self.spec.shard_size

    @functools.cached_property
    def indices(self) -> tuple[int, ...]:
        """Those of the leaves in the tree."""
        return tuple(index for batch in self.batches for index in batch.indices)


def scratch_bytes(specs: Sequence[ShardedSpec]) -> int:
    """The unit of scratch memory for a tree: a sixteenth of it, between 1 MiB and 1 GiB."""
    return min(max(sum(spec.nbytes for spec in specs) // 16, 2**20), 2**30)


def make_batches(specs: Sequence[ShardedSpec]) -> list[Batch]:
    """Batches every leaf that has elements, up to two units of scratch memory at a time.

    Batches of one spec are adjacent.
    """
    groups = defaultdict(list)
    for index, spec in enumerate(specs):
        if spec.nbytes:
            groups[spec].append(index)
    budget = scratch_bytes(specs)
    batches: list[Batch] = []
    for spec, indices in groups.items():
        most = min(max(len(indices) // 100, _MAX_LEAVES), _MAX_LEAVES_OF_MANY)
        size = _batch_size(len(indices), min(max(2 * budget // spec.nbytes, 1), most))
        for start in range(0, len(indices), size):
            first_shard = batches[-1].shards.stop if batches else 0
            batches.append(Batch(spec, tuple(indices[start : start + size]), budget, first_shard))
    return batches


def _batch_size(count: int, limit: int) -> int:
    """Prefers a size that divides ``count``, since a remainder is one more set of programs."""
    for size in range(limit, limit // 2, -1):
        if count % size == 0:
            return size
    return math.ceil(count / math.ceil(count / limit))


class Structure:
    """What follows from a tree's paths and specs. Trees that are alike share one.

    Attributes:
        kinds_of_batch: One batch of each spec and size. Those that are alike share their programs.
    """

    def __init__(self, paths: tuple[tuple[Path, ...], ...], specs: tuple[ShardedSpec, ...]) -> None:
        pairs = zip(paths, specs, strict=True)
        self.schema = Schema(tuple(LeafInfo(names, x.leaf_shape, x.dtype) for names, x in pairs))
        self.nbytes = sum(spec.nbytes for spec in specs)
        self.scratch_bytes = scratch_bytes(specs)
        self.batches = make_batches(specs)
        kinds = {(batch.spec, len(batch.indices)): batch for batch in self.batches}
        self.kinds_of_batch = list(kinds.values())
        self.bundles: list[Bundle] = []
        for _, alike in itertools.groupby(self.batches, lambda batch: batch.spec):
            batches = tuple(alike)
            step = max(_BUNDLE_BYTES // batches[0].nbytes, 1)
            self.bundles += [Bundle(batches[n : n + step]) for n in range(0, len(batches), step)]


# A publisher or a subscriber holds on to its structure, however many other trees come and go.
_structures_in_use: weakref.WeakValueDictionary[Any, Structure] = weakref.WeakValueDictionary()


@functools.lru_cache(maxsize=16)
def _shared_structure(
    paths: tuple[tuple[Path, ...], ...], specs: tuple[ShardedSpec, ...]
) -> Structure:
    structure = _structures_in_use.get((paths, specs))
    if structure is None:
        structure = _structures_in_use[paths, specs] = Structure(paths, specs)
    return structure


@dataclass(frozen=True)
class Tree:
    """Leaves with their paths and specs.

    Each leaf lies where its spec says. It may be of a wider dtype, and is then cast as it is read.
    """

    paths: Sequence[tuple[Path, ...]]
    specs: Sequence[ShardedSpec]
    leaves: Sequence[Any]

    @staticmethod
    def of(flat: Flat, *, allow_abstract: bool = False, may_span: bool = False) -> "Tree":
        describe = spec_of if allow_abstract else concrete_spec
        pairs = zip(flat.leaves, flat.paths, strict=True)
        specs = [describe(leaf, paths[0], may_span=may_span) for leaf, paths in pairs]
        return Tree(flat.paths, specs, flat.leaves)

    @staticmethod
    def of_leaf(name: str, leaf: Array) -> "Tree":
        return Tree([((name,),)], [concrete_spec(leaf, (name,))], [leaf])

    def with_leaves(self, leaves: Any) -> "Tree":
        """A plain tree with these paths and specs. ``leaves`` gives each leaf by its index."""
        tree = Tree(self.paths, self.specs, leaves)
        vars(tree)["structure"] = self.structure
        return tree

    def without_leaves(self) -> "Tree":
        return self.with_leaves(())

    @functools.cached_property
    def structure(self) -> Structure:
        return _shared_structure(tuple(self.paths), tuple(self.specs))

    @property
    def schema(self) -> Schema:
        return self.structure.schema

    @property
    def batches(self) -> list[Batch]:
        return self.structure.batches

    @property
    def kinds_of_batch(self) -> list[Batch]:
        return self.structure.kinds_of_batch

    @property
    def bundles(self) -> list[Bundle]:
        return self.structure.bundles

    @property
    def nbytes(self) -> int:
        return self.structure.nbytes

    @property
    def scratch_bytes(self) -> int:
        return self.structure.scratch_bytes

    @property
    def is_resident(self) -> bool:
        """Whether ``load`` gives the leaves themselves, and so takes no memory."""
        return not any(batch.spec.on_host for batch in self.batches)

    def is_like(self, other: "Tree") -> bool:
        """Whether the two differ in nothing but their leaves' values."""
        return self.paths == other.paths and self.specs == other.specs

    def aligned(self, schema: Schema, source: str) -> "Tree":
        """One leaf for each of ``schema``, in its order. ``source`` is as in ``Schema.match``."""
        numbers = schema.match(self.schema, source)
        if np.array_equal(numbers, np.arange(len(numbers))):
            return self
        _, first = np.unique(numbers, return_index=True)
        if len(first) < len(numbers):
            copies = np.flatnonzero(numbers == np.bincount(numbers).argmax()).tolist()
            tied = " and ".join(format_path(self.paths[i][0]) for i in copies)
            raise MismatchError(
                f"{tied}: tied in {source}, but separate in the others. Tie both or neither."
            )
        return self._reordered(first.tolist())

    def _reordered(self, order: list[int]) -> "Tree":
        columns: tuple[Sequence[Any], ...] = (self.paths, self.specs, self.leaves)
        return Tree(*([column[i] for i in order] for column in columns))

    def fetch(self, batch: Batch) -> Sequence[Array]:
        """A batch's leaves. A subclass may make them on demand."""
        return batch.pick(self.leaves)

    def load(self, batch: Batch) -> list[jax.Array]:
        """A batch's leaves, as arguments for a program."""
        leaves: Any = self.fetch(batch)
        return to_device(leaves, batch.spec) if batch.spec.on_host else list(leaves)

    def shards(self, batch: Batch, members: Sequence[int] | None = None) -> list[LeafShards]:
        """The words of each shard of a batch's leaves, or of some of its members, on the host."""
        return host_shards(self.fetch(batch), batch.spec, members)

    def locate(self, batch: Batch, *, keeps_masters: bool = False) -> Located:
        """``shards``, by address."""
        return locate(self.fetch(batch), batch.spec, keeps_masters=keeps_masters)
