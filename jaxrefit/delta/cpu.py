"""Selecting and adding changes for leaves in host memory.

XLA's CPU backend takes many times as long as a compiled loop to find and gather scattered words, so
loops read these leaves where they lie. Only a write to a JAX array needs a program.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrefit.arrays.programs import Program, from_words, own_context, per_shard, to_words
from jaxrefit.arrays.sharding import Array, ShardedSpec
from jaxrefit.arrays.tree import Batch, Bundle, Tree
from jaxrefit.core import dtypes, pool
from jaxrefit.delta.non_finite import rise_by_run
from jaxrefit.delta.reading import Source
from jaxrefit.delta.rounds import round_rows, rounds_of
from jaxrefit.delta.selection import Findings, Selected
from jaxrefit.replica.memory import cut_into_pieces, gains_of, group_pieces
from jaxrefit.wire import loops
from jaxrefit.wire.digest import add_sums
from jaxrefit.wire.layout import Layout
from jaxrefit.wire.tables import Runs, Table

_PIECE_WORDS = 2**19
_PIECES_OF_A_JOB = 32  # Each job leaves the caches cold, which makes its Python slow.
_PIECES_OF_A_LAST_JOB = 16
_SMALL_SHARD_WORDS = 2**12  # Up to this size, copying a shard costs no more than a scatter.
_SPARE_JOBS = 5  # They keep the threads busy while the caller locates the next bundle.
_CHANGES_OF_A_TABLE = 2**18  # A table ends at the first piece that takes it past so many.

_IN_PLACE = {
    # The first pass would turn a bf16 scatter into a float32 one over a copy of the leaf. The
    # second would give each leaf kernels of its own, which doubles the time to compile.
    "xla_disable_hlo_passes": "float-normalization-bf16,fusion",
    "xla_llvm_disable_expensive_passes": True,  # They cannot make a scatter any quicker.
}


class _Pieces(NamedTuple):
    """Runs of words to compare. All but ``shards`` are as ``loops.find_changes`` takes them."""

    old_addresses: np.ndarray
    new_addresses: np.ndarray
    are_masters: np.ndarray
    firsts: np.ndarray
    sizes: np.ndarray
    limits: np.ndarray
    shards: np.ndarray


class _Job(NamedTuple):
    """Some pieces of the same shard of a bundle's leaves, and what keeps their memory alive."""

    bundle: Bundle
    shard: int
    pieces: _Pieces
    owners: object

    def part(self, some: slice) -> "_Job":
        return self._replace(pieces=_Pieces(*[array[some] for array in self.pieces]))

    def split(self, words: int) -> list["_Job"]:
        """Jobs of about so many words."""
        return [self.part(some) for some in group_pieces(self.pieces.sizes, words)]


class _Compared(NamedTuple):
    """The changes in a job's pieces, with a run or a row for each piece in every field."""

    job: _Job
    table: Table
    counts: np.ndarray
    are_exact: np.ndarray
    gains: np.ndarray
    rises: np.ndarray


def select(
    bundles: Sequence[Bundle],
    old: Source,
    new: Tree,
    layout: Layout,
    is_whole: np.ndarray | None,
    findings: Findings,
) -> Iterator[Selected]:
    """Compares bundles on the pool's threads. See ``diff.select``."""
    jobs = _jobs(bundles, old, new, is_whole)
    columns = []
    for job, table, counts, are_exact, gains, rises in _run(jobs, layout):
        listed = table.counts
        columns.append((table.shards, counts, are_exact, listed, gains, rises))
        compared = int(job.pieces.sizes.sum())
        yield Selected(job.bundle, job.shard, table.only(listed > 0), int(listed.sum()), compared)

    # This is done once, since the threads wait while the caller holds the GIL.
    joined = map(np.concatenate, zip(*columns, strict=True))
    shards, counts, are_exact, listed, gains, rises = joined
    findings.is_miscounted[shards[~are_exact]] = True
    np.add.at(findings.counts, shards, counts)
    np.add.at(findings.listed, shards, listed)
    add_sums(findings.gains, shards, gains)
    np.add.at(findings.rises, shards, rises)


def _jobs(
    bundles: Sequence[Bundle], old: Source, new: Tree, is_whole: np.ndarray | None
) -> Iterator[_Job]:
    """The jobs become smaller towards the end, so that the threads finish together."""
    words_left = sum(bundle.words for bundle in bundles)
    for bundle in bundles:
        words_left -= bundle.words
        is_last = words_left < _PIECES_OF_A_JOB * _PIECE_WORDS
        pieces = _PIECES_OF_A_LAST_JOB if is_last else _PIECES_OF_A_JOB
        yield from _jobs_of_bundle(bundle, old, new, is_whole, pieces)


def _jobs_of_bundle(
    bundle: Bundle, old: Source, new: Tree, is_whole: np.ndarray | None, pieces_of_a_job: int
) -> Iterator[_Job]:
    spec = bundle.spec
    before = [old.locate(batch) for batch in bundle.batches]
    after = [new.locate(batch, keeps_masters=is_whole is None) for batch in bundle.batches]
    old_addresses = np.concatenate([located.addresses for located in before])
    new_addresses = np.concatenate([located.addresses for located in after])
    are_masters = np.concatenate([located.are_masters for located in after])

    rows, firsts, sizes, groups = _cuts(spec, len(bundle.indices), pieces_of_a_job)
    # Until it is known which leaves go whole, a piece that mostly changed is taken to be of one.
    limits = sizes // 2 if is_whole is None else sizes * ~is_whole[list(bundle.indices)][rows]
    for shard in range(spec.shards):
        own = rows * spec.shards + shard
        numbers = bundle.shards.start + own
        pieces = _Pieces(
            old_addresses[own], new_addresses[own], are_masters[own], firsts, sizes, limits, numbers
        )
        yield from map(_Job(bundle, shard, pieces, (before, after)).part, groups)


@functools.lru_cache(maxsize=1024)
def _cuts(
    spec: ShardedSpec, num_leaves: int, pieces_of_a_job: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[slice]]:
    """How one shard of each of some leaves is cut into pieces, and those are dealt into jobs.

    It returns each piece's leaf, first word and size, and then the slice of pieces for each job.
    """
    piece_words = _piece_words(spec)
    rows, firsts, sizes = cut_into_pieces(np.full(num_leaves, spec.shard_size), piece_words)
    return rows, firsts, sizes, group_pieces(sizes, pieces_of_a_job * piece_words)


def _piece_words(spec: ShardedSpec) -> int:
    """Halves a large shard again and again, so that jobs end where cells do, and none is split."""
    words = spec.shard_size
    if words <= _PIECE_WORDS:
        return _PIECE_WORDS
    while words > _PIECE_WORDS:
        words = -(-words // 2)
    return words + -words % spec.words_per_element


def _run(jobs: Iterable[_Job], layout: Layout) -> Iterator[_Compared]:
    """A job ends when its table is full, which bounds the memory. What it leaves is run next."""
    calls = (functools.partial(_compare, job, layout) for job in jobs)
    with contextlib.closing(pool.run_in_order(calls, spare=_SPARE_JOBS)) as results:
        for compared, rest in results:
            yield compared
            if rest is not None:
                words = int(compared.job.pieces.sizes.sum())
                yield from _run(rest.split(max(words // 2, 1)), layout)


def _compare(job: _Job, layout: Layout) -> tuple[_Compared, _Job | None]:
    """Compares as many of a job's pieces as a table has room for, and returns the rest."""
    spec = job.bundle.spec
    pieces = job.pieces
    most_changes = min(pieces.sizes.sum(), pieces.sizes.max() + _CHANGES_OF_A_TABLE)
    room = most_changes + loops.finding.SPARE_ENTRIES
    rounded = np.empty(loops.finding.BLOCK_WORDS, spec.word_dtype)
    indices = np.empty(room, np.uint32)
    diffs = np.empty(room, spec.word_dtype)
    words = np.empty(room, spec.word_dtype)
    counts = np.empty_like(pieces.sizes)
    are_exact = np.empty(counts.size, bool)
    ends = np.empty_like(pieces.sizes)
    done = loops.finding.find_changes(
        *pieces[:-1],
        spec.words_per_element,
        rounded,
        indices,
        diffs,
        words,
        counts,
        are_exact,
        ends,
    )
    listed = slice(ends[done - 1])
    table = Table.end_to_end(
        pieces.shards[:done], ends[:done], indices[listed].copy(), diffs[listed].copy()
    )
    gains = gains_of(table, words, layout)
    rises = rise_by_run(table, words, spec.dtype)
    rest = None
    if done < counts.size:
        rest = job.part(slice(done, None))
        job = job.part(slice(done))
    return _Compared(job, table, counts[:done], are_exact[:done], gains, rises), rest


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

    @jax.jit
    def take_leaf(stack: jax.Array, row: jax.Array) -> jax.Array:
        return from_words(lax.dynamic_index_in_dim(stack, row), spec.local_shape, spec.dtype)

    def set_words(leaves: list[jax.Array], *tables: jax.Array) -> list[jax.Array]:
        # Behind the barrier the rows are arguments, so the leaves share the kernels that slice.
        rows = lax.optimization_barrier([np.uint32(row) for row in range(len(leaves))])
        if spec.shard_size > _SMALL_SHARD_WORDS:
            return [set_leaf(leaf, row, *tables) for leaf, row in zip(leaves, rows, strict=True)]
        # Leaves never share the kernel of a scatter, which takes some 12 ms to compile. So small
        # shards are copied into a stack, which needs only one.
        stack = jax.vmap(_set)(jnp.stack(list(map(to_words, leaves))), *tables)
        return [take_leaf(stack, row) for row in rows]

    options = _IN_PLACE if as_values else None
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
        result = np.asarray(jax.jit(_set, compiler_options=_IN_PLACE)(values, indices, written))
    return np.array_equal(dtypes.host_words(result), np.append(written, patterns))
