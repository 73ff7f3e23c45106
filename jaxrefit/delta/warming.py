"""Compiling what a refit will need before it is needed, so that no later step stalls on it."""

import functools
from collections.abc import Callable, Collection

import jax
import numpy as np

from jaxrefit.arrays.digest import shard_sums, sums_program
from jaxrefit.arrays.programs import (
    compile_overwrite,
    compile_side_by_side,
    values_program,
    words_program,
)
from jaxrefit.arrays.tree import Batch, Tree
from jaxrefit.core import dtypes
from jaxrefit.delta import cpu, devices
from jaxrefit.delta.diff import Diff
from jaxrefit.delta.reading import is_in_host_memory
from jaxrefit.delta.rounds import rounds_of
from jaxrefit.replica.host import HostShards
from jaxrefit.replica.replica import Replica
from jaxrefit.wire import packing, whole
from jaxrefit.wire.compact import encoding
from jaxrefit.wire.digest import combine
from jaxrefit.wire.tables import Runs
from jaxrefit.wire.tiles import Tile


def compile_selecting(
    tree: Tree, baseline_kind: str, load_words: Callable[[Batch], list[jax.Array]] | None = None
) -> None:
    """Compiles the programs with which a publisher compares a tree, and moves its baseline.

    ``load_words`` gives those of a baseline on the devices. Otherwise a batch's are made here.
    """

    def compile_batch(batch: Batch, leaves: list[jax.Array]) -> None:
        spec = batch.spec
        if is_in_host_memory(spec):
            if any(leaf.dtype != spec.dtype for leaf in leaves):
                words_program(spec).compile(leaves)
            return
        words = words_program(spec)(leaves) if load_words is None else load_words(batch)
        devices.warm_up_selecting(batch, words, leaves)
        shard_sums(words, spec)
        if baseline_kind == "device":
            devices.warm_up_baseline(batch, words, leaves)

    batches = [batch for batch in tree.kinds_of_batch if not batch.spec.on_host]
    jobs = (functools.partial(compile_batch, batch, tree.load(batch)) for batch in batches)
    takes_memory = not tree.is_resident or load_words is None
    compile_side_by_side(jobs, one_at_a_time=takes_memory)


def compile_writing(tree: Tree, *, donate: bool | None) -> None:
    """Compiles the programs that update a tree, which may be abstract. None means either way."""

    def compile_batch(batch: Batch) -> None:
        spec = batch.spec
        leaves = [spec.abstract()] * len(batch.indices)
        if is_in_host_memory(spec):
            cpu.warm_up_writing(batch)
        else:
            devices.warm_up_writing(batch)
            sums_program(spec).compile(leaves, ((len(spec.shard_shape),), np.dtype(np.uint32)))
        if donate is not False:
            compile_overwrite(spec)
        if donate is not True:
            values_program(spec).compile(leaves)

    batches = [batch for batch in tree.kinds_of_batch if not batch.spec.on_host]
    compile_side_by_side(functools.partial(compile_batch, batch) for batch in batches)


def compile_loops(tree: Tree, codecs: Collection[str]) -> None:
    """Compiles the host's loops by sending a small leaf of each of a tree's dtypes through them."""
    for dtype in {batch.spec.dtype for batch in tree.batches}:
        _rehearse(dtype, "compact" in codecs)


@functools.cache
def _rehearse(dtype: np.dtype, with_ranks: bool) -> None:
    old = np.zeros(1024, dtype)
    new = old.copy()
    new.view(np.uint8)[: new.nbytes // 4] = 1
    before = Tree.of_leaf("leaf", old)
    (batch,) = before.batches
    shards = HostShards.alone(before.schema)
    shards.fill([(0, old)])
    replica = Replica(shards)

    with Diff(before, replica.leaf_sums, Tree.of_leaf("leaf", new), "fast") as diff:
        diff.settle(diff.counts, reads_in_full=False, detach=False)
        tiles: list[Tile] = list(diff.tiles())
    runs = Runs.of([packing.unpack(tiles, shards.layout)], "diffs")
    next(rounds_of(batch, runs, 1))
    if with_ranks and dtypes.is_float(dtype):
        tiles = [job() for job in encoding.ranking_jobs(tiles[0], dtype, shards.read_box)]
    replica.apply(tiles, combine(before.schema, diff.sums))
    whole.decode(whole.encode(tiles[0].region, dtypes.host_words(old)), dtypes.word_dtype(dtype))
