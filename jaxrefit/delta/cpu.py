"""Selecting and adding changes for leaves in host memory.

XLA's CPU backend takes many times as long as a compiled loop to find and gather scattered words, so
loops read these leaves where they lie. Only a write to a JAX array needs a program.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from jaxrefit.arrays.programs import Program, from_words, own_context, per_shard, to_words
from jaxrefit.arrays.sharding import Array, ShardedSpec
from jaxrefit.arrays.tree import Batch, Bundle, Tree
from jaxrefit.core import dtypes, pool
from jaxrefit.delta.reading import Source
from jaxrefit.delta.rounds import round_rows, rounds_of
from jaxrefit.delta.selection import Findings, Selected
from jaxrefit.replica.memory import cut_into_pieces, gains_of, group_pieces
from jaxrefit.wire import loops
from jaxrefit.wire.layout import Layout
from jaxrefit.wire.tables import Runs, Table

_PIECE_WORDS = 2**19
_MOST_WORDS_OF_A_JOB = 2**23
_CHANGES_OF_A_TABLE = 2**16  # A table ends at the first piece that takes it past so many.

# Left on, this pass turns a bf16 scatter on CPU into a float32 one over a copy of the leaf.
_KEEP_BF16 = {"xla_disable_hlo_passes": "float-normalization-bf16"}


class _Pieces(NamedTuple):
    """Runs of words to compare. The first six arrays are as ``loops.find_changes`` takes them."""

    old_addresses: np.ndarray
    new_addresses: np.ndarray
    are_masters: np.ndarray
    firsts: np.ndarray
    sizes: np.ndarray
    limits: np.ndarray
    shards: np.ndarray

    def part(self, some: slice) -> "_Pieces":
        return _Pieces(*(array[some] for array in self))


class _Compared(NamedTuple):
    """The changes in some pieces. The table, ``counts`` and ``gains`` have a run for each piece."""

    selected: Selected
    counts: np.ndarray
    gains: np.ndarray


def select(
    bundles: Iterable[Bundle],
    old: Source,
    new: Tree,
    layout: Layout,
    is_whole: np.ndarray | None,
    findings: Findings,
) -> Iterator[Selected]:
    """Compares bundles on the pool's threads. See ``diff.select``."""
    jobs = (job for bundle in bundles for job in _jobs(bundle, old, new, layout, is_whole))
    for results in pool.run_in_order(jobs):
        for selected, counts, gains in results:
            table = selected.table
            is_miscounted = counts == loops.finding.UNCASTABLE
            findings.is_miscounted[table.shards[is_miscounted]] = True
            np.add.at(findings.counts, table.shards, counts * ~is_miscounted)
            np.add.at(findings.listed, table.shards, table.counts)
            np.add.at(findings.gains, table.shards, gains)
            yield selected._replace(table=table.only(table.counts > 0))


def _jobs(
    bundle: Bundle, old: Source, new: Tree, layout: Layout, is_whole: np.ndarray | None
) -> Iterator[Callable[[], list[_Compared]]]:
    """Each job compares one shard of some leaves, or a part of it."""
    spec = bundle.spec
    before = [old.locate(batch) for batch in bundle.batches]
    after = [new.locate(batch, keeps_masters=is_whole is None) for batch in bundle.batches]
    old_addresses = np.concatenate([located.addresses for located in before])
    new_addresses = np.concatenate([located.addresses for located in after])
    are_masters = np.concatenate([located.are_masters for located in after])

    rows, firsts, sizes = cut_into_pieces(
        np.full(len(bundle.indices), spec.shard_size), _PIECE_WORDS
    )
    # Until it is known which leaves go whole, a piece that mostly changed is taken to be of one.
    limits = sizes // 2 if is_whole is None else sizes * ~is_whole[list(bundle.indices)][rows]
    words_of_a_job = min(max(bundle.budget // 4, _PIECE_WORDS), _MOST_WORDS_OF_A_JOB)
    parts = group_pieces(sizes, words_of_a_job, np.zeros(sizes.size))
    for shard in range(spec.shards):
        own = rows * spec.shards + shard
        pieces = _Pieces(
            old_addresses[own],
            new_addresses[own],
            are_masters[own],
            firsts,
            sizes,
            limits,
            bundle.shards.start + own,
        )
        for some in parts:
            yield functools.partial(
                _compare, bundle, shard, pieces.part(some), layout, before, after
            )


def _compare(
    bundle: Bundle, shard: int, pieces: _Pieces, layout: Layout, *owners: object
) -> list[_Compared]:
    """``owners`` keep the pieces' memory alive for as long as the job exists."""
    word = bundle.spec.word_dtype
    room = min(pieces.sizes.sum(), _PIECE_WORDS + _CHANGES_OF_A_TABLE) + loops.finding.SPARE_ENTRIES
    rounded = np.empty(loops.finding.BLOCK_WORDS, word)
    indices = np.empty(room, np.uint32)
    diffs = np.empty(room, word)
    words = np.empty(room, word)
    width = dtypes.words_per_element(bundle.spec.dtype)

    results = []
    while pieces.sizes.size:
        counts = np.empty_like(pieces.sizes)
        ends = np.empty_like(pieces.sizes)
        done = loops.finding.find_changes(
            *pieces[:-1], width, rounded, indices, diffs, words, counts, ends
        )
        listed = slice(ends[done - 1])
        table = Table.end_to_end(
            pieces.shards[:done], ends[:done], indices[listed].copy(), diffs[listed].copy()
        )
        gains = gains_of(table, words, layout)
        selected = Selected(bundle, shard, table, int(pieces.sizes[:done].sum()))
        results.append(_Compared(selected, counts[:done], gains))
        pieces = pieces.part(slice(done, None))
    return results


def set_words(batch: Batch, leaves: list[Array], runs: Runs) -> list[Array]:
    """A batch's JAX leaves with the new words of some runs in them. It donates ``leaves``."""
    program = set_program(batch.spec)
    for number, tables in enumerate(rounds_of(batch, runs, set_slots(batch.spec))):
        if number:  # Or all the rounds' arrays would pile up.
            jax.block_until_ready(leaves[-1])
        leaves = program(leaves, *tables)
    return leaves


def warm_up_writing(batch: Batch) -> None:
    spec = batch.spec
    leaves = [spec.abstract()] * len(batch.indices)
    set_program(spec).compile(leaves, *round_rows(spec, len(leaves), set_slots(spec)))


def set_slots(spec: ShardedSpec) -> int:
    """The changes that one call of ``set_program`` carries for one shard of one leaf."""
    slots = min(max(spec.shard_size // 256, 64), 2**20)
    return min(slots + -slots % 32, spec.shard_size)


def set_program(spec: ShardedSpec) -> Program:
    """``leaves, indices, words`` -> the leaves with those words there. It donates them."""
    return _set_program(spec, _scatters_exactly(spec.dtype))


@functools.lru_cache(maxsize=1024)
def _set_program(spec: ShardedSpec, as_values: bool) -> Program:
    @jax.jit  # It is traced once for all the leaves of a batch.
    def set_leaf(
        leaf: jax.Array, row: jax.Array, indices: jax.Array, words: jax.Array
    ) -> jax.Array:
        indices = lax.dynamic_index_in_dim(indices, row, keepdims=False)
        words = lax.dynamic_index_in_dim(words, row, keepdims=False)
        if as_values:
            return _set(leaf, indices, words)
        # On CPU a bitcast copies the leaf, so this way is only for the dtypes that need it.
        return from_words(_set(to_words(leaf), indices, words), spec.local_shape, spec.dtype)

    def set_words(leaves: list[jax.Array], *tables: jax.Array) -> list[jax.Array]:
        # Behind the barrier the rows are not constants, so all leaves share one compiled kernel.
        rows = lax.optimization_barrier([np.uint32(row) for row in range(len(leaves))])
        return [set_leaf(leaf, row, *tables) for leaf, row in zip(leaves, rows, strict=True)]

    options = _KEEP_BF16 if as_values else None
    return per_shard(set_words, spec, returns_leaves=True, donate=True, compiler_options=options)


def _set(leaf: jax.Array, indices: jax.Array, words: jax.Array) -> jax.Array:
    # Indexing with brackets would turn uint32 indices into int32, and lose those above 2**31.
    numbers = lax.ScatterDimensionNumbers((), (0,), (0,))
    values = from_words(words, words.shape, leaf.dtype)
    flat = lax.scatter(leaf.reshape(-1), indices[:, None], values, numbers, mode="drop")
    return flat.reshape(leaf.shape)


@functools.cache
def _scatters_exactly(dtype: np.dtype) -> bool:
    """Whether the CPU backend moves values of ``dtype`` untouched. Some it converts, NaNs and all.

    That depends on the release of XLA, so this tries every sign, exponent and kind of NaN.
    """
    width = dtypes.itemsize_bits(dtype)
    if not 8 <= width <= 32 or dtype == np.bool_:
        return False
    if not dtypes.is_float(dtype):
        return True
    patterns = np.arange(2 ** min(width, 16), dtype=dtypes.word_dtype(dtype))
    if width == 32:
        patterns = patterns << 16 | 1
    values, written = np.tile(patterns, 2).view(dtype), patterns[::-1].copy()
    one_cpu = jax.sharding.Mesh(jax.local_devices(backend="cpu")[:1], ("cpu",))
    with own_context(ShardedSpec(values.shape, dtype, jax.NamedSharding(one_cpu, jax.P()))):
        indices = np.arange(patterns.size, dtype=np.uint32)
        result = np.asarray(jax.jit(_set, compiler_options=_KEEP_BF16)(values, indices, written))
    return np.array_equal(dtypes.host_words(result), np.append(written, patterns))
