"""How to run a function on each shard of some leaves."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxrefit.arrays.jax_compat import buffer_devices
from jaxrefit.arrays.sharding import Array, ShardedSpec, mesh_axes
from jaxrefit.core import pool
from jaxrefit.core.boxes import copy_bits
from jaxrefit.core.dtypes import DTYPES, Shape, itemsize_bits, word_dtype, word_shape

_OWN_SETTINGS: list[tuple[Any, str]] = [
    (jax.numpy_dtype_promotion, "standard"),
    (jax.numpy_rank_promotion, "allow"),
    (jax.transfer_guard_host_to_device, "allow"),
    (jax.transfer_guard_device_to_device, "allow"),
    (jax.transfer_guard_device_to_host, "allow"),
]


def _needs_x64(dtype: np.dtype) -> bool:
    return dtype.itemsize >= 8 and dtype != np.complex64


@contextlib.contextmanager
def own_context(spec: ShardedSpec) -> Iterator[None]:
    """Shields work on a leaf from the caller's settings, and from a silent cut to 32 bits."""
    with jax.default_device(spec.home), outside_callers_mesh(), contextlib.ExitStack() as stack:
        # Entering a setting is slow, so only those that the caller has changed are entered.
        for setting, wanted in _OWN_SETTINGS:
            if setting.value not in (wanted, None):
                stack.enter_context(setting(wanted))
        if _needs_x64(spec.dtype) and not spec.on_host:
            stack.enter_context(jax.enable_x64(True))
        yield


@dataclass(frozen=True)
class Program:
    """A jitted function over the shards of leaves of one spec. See ``per_shard``."""

    jitted: Any
    spec: ShardedSpec
    table_sharding: Sharding | None

    def __call__(self, leaves: Any, *tables: Any) -> Any:
        with own_context(self.spec):
            # For one shard, jit places them itself, at a tenth of the cost.
            if self.spec.shards > 1 and any(isinstance(x, np.ndarray) for x in tables):
                tables = jax.device_put(tables, self.table_sharding)
            return self.jitted(leaves, tables)

    def origins(self, zeros: int = 0) -> jax.Array:
        """The table of each shard's origin in the leaf, followed by so many zeros.

        It stays on the devices, since placing a table costs the host more than a call does.
        """
        origins = _placed_origins(self.spec, self.table_sharding, zeros)
        if origins.is_deleted():  # Some programs free memory by deleting every live array.
            _placed_origins.cache_clear()
            return _placed_origins(self.spec, self.table_sharding, zeros)
        return origins

    def fetch(self, *tables: jax.Array) -> list[list[np.ndarray]]:
        """The row of each shard in each of some results, on the host. On CPU those are views."""
        tables[-1].block_until_ready()  # One wait costs less than a wait for each shard.
        with jax.transfer_guard_device_to_host("allow"):
            fetched = copy_to_host([shard_arrays(table, self.spec) for table in tables])
        return [[row[0] for row in rows] for rows in fetched]

    def compile(self, leaves: Any, *rows: tuple[Shape, np.dtype]) -> None:
        """Compiles for some leaves, and for NumPy tables with rows of these shapes and dtypes."""
        sharding = self.table_sharding if self.spec.shards > 1 else None
        tables = tuple(
            jax.ShapeDtypeStruct((self.spec.shards, *shape), dtype, sharding=sharding)
            for shape, dtype in rows
        )
        with own_context(self.spec):
            self.jitted.lower(leaves, tables).compile()


@functools.lru_cache(maxsize=1024)
def _placed_origins(spec: ShardedSpec, table_sharding: Sharding | None, zeros: int) -> jax.Array:
    table = np.pad(spec.origins.astype(np.uint32), [(0, 0), (0, zeros)])
    with own_context(spec), jax.ensure_compile_time_eval():
        return jax.device_put(table, table_sharding or spec.sharding)


def shard_arrays(array: jax.Array, spec: ShardedSpec) -> list[jax.Array]:
    """Each shard of an array on the devices of ``spec``, as an array on one device."""
    if spec.shards == 1:
        return [array.addressable_data(0)]
    return [array.addressable_data(n) for n in _buffer_numbers(array.sharding, spec)]


@functools.lru_cache(maxsize=1024)
def _buffer_numbers(sharding: Sharding, spec: ShardedSpec) -> list[int]:
    devices = buffer_devices(sharding)
    return [devices.index(device) for device in spec.shard_devices]


def fetch_shards(arrays: Sequence[jax.Array], spec: ShardedSpec) -> list[list[np.ndarray]]:
    """``shard_arrays`` of some arrays, on the host and in any order in memory.

    On CPU those are views.
    """
    shards = [shard_arrays(array, spec) for array in arrays]
    if spec.home.platform != "cpu" or spec.memory_layout or itemsize_bits(spec.dtype) < 8:
        return copy_to_host([[new_handle(x) for x in held] for held in shards])
    return [[np.asarray(x) for x in held] for held in shards]


def copy_to_host(shards: Sequence[Sequence[jax.Array]]) -> list[list[np.ndarray]]:
    """Copies one-device arrays to the host, all at the same time."""
    for shard in itertools.chain.from_iterable(shards):
        shard.copy_to_host_async()
    return [[np.asarray(x) for x in held] for held in shards]


def new_handle(shard: jax.Array) -> jax.Array:
    """The same one-device buffer. JAX keeps a host copy on a handle for as long as that lives."""
    return jax.make_array_from_single_device_arrays(shard.shape, shard.sharding, [shard])


def compile_side_by_side(
    jobs: Iterable[Callable[[], object]], *, one_at_a_time: bool = False
) -> None:
    """Runs jobs that compile programs on the pool, since one compilation takes one core."""
    x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]

    def as_on_this_thread(job: Callable[[], object]) -> None:
        same = x64 == jax.config.jax_enable_x64  # type: ignore[attr-defined]
        with contextlib.nullcontext() if same else jax.enable_x64(x64):
            job()

    if one_at_a_time:
        for job in jobs:
            job()
            del job  # It may hold a batch, which must go before the next one is made.
    else:
        pool.run_all(functools.partial(as_on_this_thread, job) for job in jobs)


def per_shard(
    function: Callable[..., Any],
    spec: ShardedSpec,
    *,
    returns_leaves: bool = False,
    donate: bool = False,
    compiler_options: dict[str, Any] | None = None,
) -> Program:
    """Compiles ``function(leaves, *tables)`` to run on each shard, with no communication.

    ``leaves`` is a pytree of arrays that are sharded as ``spec`` says. A *table* has one row for
    each shard, and the function sees only its own row. It returns tables, or else leaves.
    """

    def on_shard(leaves: Any, tables: Any) -> Any:
        result = function(leaves, *(table[0] for table in tables))
        return result if returns_leaves else jax.tree.map(lambda row: row[None], result)

    sharding, table_sharding = spec.sharding, None
    options: dict[str, Any] = {"donate_argnums": 0} if donate else {}
    mapped: Callable[..., Any] = on_shard
    if isinstance(sharding, NamedSharding):
        axes = tuple(axis for entry in sharding.spec for axis in mesh_axes(entry) if axis)
        rows = PartitionSpec(axes if spec.shards > 1 else None)
        table_sharding = NamedSharding(sharding.mesh, rows)
        options["out_shardings"] = table_sharding
        mapped = jax.shard_map(
            on_shard,
            mesh=sharding.mesh,
            in_specs=(sharding.spec, rows),
            out_specs=sharding.spec if returns_leaves else rows,
            check_vma=False,
        )
    if returns_leaves and (table_sharding or spec.memory_layout):
        options["out_shardings"] = spec.placement
    if spec.home.platform == "cpu":  # XLA's own limit of 256 bits slows the digest down.
        compiler_options = {"xla_cpu_prefer_vector_width": 512, **(compiler_options or {})}
    mapped.__name__ = getattr(function, "__name__", "per_shard")
    return Program(
        jax.jit(mapped, compiler_options=compiler_options, **options), spec, table_sharding
    )


@functools.lru_cache(maxsize=1024)
def words_program(spec: ShardedSpec) -> Program:
    """``leaves`` -> their words, in buffers of their own."""

    def words(leaves: list[jax.Array]) -> list[jax.Array]:
        return [jnp.copy(shard_words(leaf, spec)) for leaf in leaves]

    return per_shard(words, spec, returns_leaves=True)


@functools.lru_cache(maxsize=1024)
def values_program(spec: ShardedSpec) -> Program:
    """Leaves or their words -> the leaves, in buffers of their own."""

    def values(leaves: list[jax.Array]) -> list[jax.Array]:
        copies = [jnp.copy(shard_words(leaf, spec)) for leaf in leaves]
        return [from_words(words, spec.local_shape, spec.dtype) for words in copies]

    return per_shard(values, spec, returns_leaves=True)


def overwrite(old: Array, new: Array, spec: ShardedSpec) -> Array:
    """``new``, in the memory of ``old``, which it donates. That leaves the allocator no holes."""
    if isinstance(old, np.ndarray):
        copy_bits(old, np.asarray(new))
        return old
    with own_context(spec):
        return _overwrite_program(spec)(old, new).block_until_ready()


def compile_overwrite(spec: ShardedSpec) -> None:
    with own_context(spec):
        _overwrite_program(spec).lower(spec.abstract(), spec.abstract()).compile()


@functools.lru_cache(maxsize=1024)
def _overwrite_program(spec: ShardedSpec) -> Any:
    def overwrite(old: jax.Array, new: jax.Array) -> jax.Array:
        return jnp.copy(new)

    return jax.jit(overwrite, donate_argnums=0, keep_unused=True, out_shardings=spec.placement)


def shard_words(shard: jax.Array, spec: ShardedSpec) -> jax.Array:
    """Inside ``per_shard``: the words of a shard that is words already, or that needs a cast."""
    if shard.dtype == spec.word_dtype:
        return shard.reshape(spec.shard_shape)
    return to_words(shard.astype(spec.dtype))


@contextlib.contextmanager
def outside_callers_mesh() -> Iterator[None]:
    """Arrays on other devices clash with that mesh. The caller's NaN checks are left too."""
    with contextlib.ExitStack() as stack:
        for check in (jax.debug_nans, jax.debug_infs):
            if check.value:
                stack.enter_context(check(False))
        if not jax.sharding.get_abstract_mesh().empty:
            stack.enter_context(jax.set_mesh(None))
        yield


def to_words(array: jax.Array) -> jax.Array:
    """The words of a JAX array."""
    dtype = array.dtype
    if dtype == np.bool_:
        words = array.astype(np.uint8)
    elif jnp.issubdtype(dtype, jnp.complexfloating):
        halves = [lax.bitcast_convert_type(x, np.uint32) for x in (array.real, array.imag)]
        words = jnp.stack(halves, axis=array.ndim)
    else:
        words = lax.bitcast_convert_type(array, _unsigned(dtype)).astype(word_dtype(dtype))
    return words.reshape(word_shape(array.shape, dtype))


def from_words(words: jax.Array, shape: Shape, dtype: np.dtype) -> jax.Array:
    """The inverse of ``to_words``."""
    if dtype == np.bool_:
        return words.reshape(shape) != 0
    if jnp.issubdtype(dtype, jnp.complexfloating):
        halves = jnp.moveaxis(words.reshape(*shape, 2, -1), -2, 0)
        real, imag = (from_words(x, shape, np.finfo(dtype).dtype) for x in halves)
        return lax.complex(real, imag)
    words = words.reshape((*shape, 2) if dtype.itemsize == 8 else shape)
    return lax.bitcast_convert_type(words.astype(_unsigned(dtype)), dtype)


def _unsigned(dtype: np.dtype) -> np.dtype:
    if dtype.itemsize > 1:
        return word_dtype(dtype)
    return DTYPES[f"uint{jax.dtypes.itemsize_bits(dtype)}"]
