"""Where the words of a leaf lie on the devices."""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Format, Layout
from jax.sharding import Mesh, NamedSharding, Sharding

from jaxrefit.arrays.jax_compat import default_memory_layout
from jaxrefit.core import dtypes
from jaxrefit.core.boxes import Box, box_at
from jaxrefit.core.dtypes import Shape
from jaxrefit.core.errors import InputError
from jaxrefit.core.paths import Path, format_path
from jaxrefit.core.schema import MAX_AXES

Array = jax.Array | np.ndarray

MAX_SHARD_WORDS = 2**32 - 2**10  # A position in a shard is a uint32, with room for padding.


@dataclass(frozen=True)
class Window:
    """Where one process's shards lie in a leaf of ``shape`` that spans several processes.

    Attributes:
        origins: The coordinates of each shard's first word in that leaf.
        factors: How many times each shard counts towards the digest, modulo 2**32.
    """

    shape: Shape
    origins: tuple[Shape, ...]
    factors: tuple[int, ...]


@dataclass(frozen=True)
class ShardedSpec:
    """A leaf's shape, dtype and placement: all that a compiled program depends on.

    The words of a leaf form a grid of equal shards, numbered in row-major order. Replicas of a
    shard count once. ``sharding`` is None for a NumPy array (``on_host``) and for a JAX array
    that is not committed to a device. With a ``window``, the array is a process's share of a leaf.
    ``memory_layout`` is set only for a leaf that is written to, and only if it is not the default.
    """

    shape: Shape
    dtype: np.dtype
    sharding: Sharding | None = None
    on_host: bool = False
    window: Window | None = None
    memory_layout: Layout | None = None

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:  # A tree of many leaves asks for it once for each.
        return hash((self.shape, self.dtype, self.sharding, self.on_host, self.window))

    @functools.cached_property
    def words_per_element(self) -> int:
        return dtypes.words_per_element(self.dtype)

    @functools.cached_property
    def word_dtype(self) -> np.dtype:
        return dtypes.word_dtype(self.dtype)

    @functools.cached_property
    def word_shape(self) -> Shape:
        return dtypes.word_shape(self.shape, self.dtype)

    @functools.cached_property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @functools.cached_property
    def local_shape(self) -> Shape:
        """The shape of one shard, in elements."""
        return self.sharding.shard_shape(self.shape) if self.sharding else self.shape

    @functools.cached_property
    def shard_shape(self) -> Shape:
        """The shape of one shard, in words."""
        return dtypes.word_shape(self.local_shape, self.dtype)

    @functools.cached_property
    def shard_size(self) -> int:
        return math.prod(self.shard_shape)

    @functools.cached_property
    def grid(self) -> Shape:
        return tuple(
            n // m if m else 1 for n, m in zip(self.word_shape, self.shard_shape, strict=True)
        )

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """The coordinates of each shard's first word: ``[shards, axes]``."""
        return np.indices(self.grid).reshape(len(self.grid), -1).T * self.shard_shape

    @functools.cached_property
    def leaf_shape(self) -> Shape:
        """The shape of the whole leaf, in elements."""
        return self.window.shape if self.window else self.shape

    @functools.cached_property
    def leaf_word_shape(self) -> Shape:
        return dtypes.word_shape(self.leaf_shape, self.dtype)

    @functools.cached_property
    def origins(self) -> np.ndarray:
        """``starts``, in the whole leaf."""
        return np.array(self.window.origins) if self.window else self.starts

    @functools.cached_property
    def factors(self) -> tuple[int, ...]:
        """How many times each shard counts towards the digest."""
        return self.window.factors if self.window else (1,) * self.shards

    @functools.cached_property
    def spans(self) -> bool:
        """Whether another process holds some of the array."""
        return self.sharding is not None and not self.sharding.is_fully_addressable

    @functools.cached_property
    def home(self) -> Any:
        """The device for arrays that are not committed to one."""
        devices = self.sharding.addressable_devices if self.sharding else jax.local_devices()[:1]
        return min(devices, key=lambda device: device.id)

    @functools.cached_property
    def shards(self) -> int:
        return len(self.starts)

    @functools.cached_property
    def boxes(self) -> tuple[Box, ...]:
        """The words of the whole leaf that each shard holds."""
        return tuple(box_at(origin, self.shard_shape) for origin in self.origins.tolist())

    @functools.cached_property
    def shard_devices(self) -> list[Any]:
        """For each shard, a device of this process that holds it."""
        if self.sharding is None:
            return [self.home]
        by_start = {
            tuple(axis.start or 0 for axis in index or ()): device
            for device, index in self.sharding.addressable_devices_indices_map(self.shape).items()
        }
        return [by_start[start] for start in sorted(by_start)]

    @functools.cached_property
    def of_words(self) -> "ShardedSpec":
        """That of a JAX array of the leaf's words."""
        return intern_spec(self.word_shape, self.word_dtype, self.sharding)

    @functools.cached_property
    def placement(self) -> Sharding | Format | None:
        """What ``jax.jit`` must be told, for a result to lie as this leaf does."""
        if self.memory_layout is None:
            return self.sharding
        return Format(self.memory_layout, self.sharding)

    def abstract(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype, sharding=self.placement)


def with_memory_layout(spec: ShardedSpec, leaf: Any) -> ShardedSpec:
    """``spec``, with the order of ``leaf`` in the devices' memory if that is not the default."""
    return spec if spec.sharding is None else _with_memory_layout(spec, leaf.format.layout)


@functools.lru_cache(maxsize=4096)
def _with_memory_layout(spec: ShardedSpec, layout: Any) -> ShardedSpec:
    if not isinstance(layout, Layout):
        return spec
    is_default = layout == default_memory_layout(spec.home, spec.local_shape, spec.dtype)
    return spec if is_default else dataclasses.replace(spec, memory_layout=layout)


# The classes that were found to be those of concrete JAX arrays. Finding that out is slow.
_ARRAY_TYPES: set[type] = set()

intern_spec = functools.lru_cache(maxsize=4096)(ShardedSpec)


def spec_of(leaf: Any, path: Path, *, may_span: bool = False) -> ShardedSpec:
    """The spec of an array or a ``jax.ShapeDtypeStruct``. Any other leaf is an error."""
    spec = _spec_of(leaf, path)
    if spec.spans and not may_span:
        raise InputError(
            f"{format_path(path)}: expected an array within this process, found one that spans "
            "others. Publisher, Subscriber and digest take those, in the processes that hold them."
        )
    return spec


def _spec_of(leaf: Any, path: Path) -> ShardedSpec:
    try:
        if type(leaf) in _ARRAY_TYPES and not leaf.is_deleted():
            return _checked_spec(leaf.shape, leaf.dtype, pinned_sharding(leaf), False)
        if isinstance(leaf, jax.core.Tracer):
            raise InputError("expected an array, found a tracer. Call jaxrefit outside jax.jit.")
        if isinstance(leaf, np.ndarray) and not isinstance(leaf, np.ma.MaskedArray):
            return _checked_spec(leaf.shape, leaf.dtype, None, True)
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return _abstract_spec(leaf)
        if not isinstance(leaf, jax.Array) or isinstance(leaf, jax.Ref):
            raise InputError(
                f"expected a JAX or NumPy array, found {type(leaf).__name__}. "
                "Wrap it in np.asarray, or leave it out. "
                "For an Equinox module, pass eqx.filter(model, eqx.is_array)."
            )
        if leaf.is_deleted():
            raise InputError(
                "expected a live array, found one that was donated or deleted. "
                "Use the weights that the donating call returned."
            )
        _ARRAY_TYPES.add(type(leaf))
        return _checked_spec(leaf.shape, leaf.dtype, pinned_sharding(leaf), False)
    except InputError as error:
        raise InputError(f"{format_path(path)}: {error}") from None


def concrete_spec(leaf: Any, path: Path, *, may_span: bool = False) -> ShardedSpec:
    """``spec_of``, for a leaf that must have values."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        raise InputError(
            f"{format_path(path)}: expected an array, found a ShapeDtypeStruct. "
            "Only Subscriber.pull takes leaves without values."
        )
    return spec_of(leaf, path, may_span=may_span)


def pinned_sharding(array: jax.Array) -> Sharding | None:
    """None if the array is free to move, as it must be when we return its successor."""
    if array.committed or array.sharding.device_set != {jax.local_devices()[0]}:
        return array.sharding
    return None


def resolve_sharding(leaf: Any, *, allow_abstract_mesh: bool = False) -> Sharding | None:
    """Where a leaf lies, or for an abstract one where it should, with its kind of memory.

    The result is None for a NumPy array, and for a JAX array that is free to move. A tracer has a
    sharding only on Explicit axes. ``jax.eval_shape`` leaves the devices out of a sharding, so they
    are taken from the mesh in scope, unless ``allow_abstract_mesh`` keeps the sharding as it is.

    Raises:
        InputError: If no mesh in scope fits. The caller adds the leaf's name.
    """
    if isinstance(leaf, jax.core.Tracer):
        traced = jax.typeof(leaf).sharding
        return traced if traced.mesh.explicit_axes else None
    if isinstance(leaf, jax.Array):
        return pinned_sharding(leaf)
    sharding = getattr(leaf, "sharding", None)
    if not isinstance(sharding, NamedSharding) or isinstance(sharding.mesh, Mesh):
        return sharding
    if sharding.mesh.empty:
        return None
    if allow_abstract_mesh:
        return sharding
    mesh = jax.sharding.get_mesh()
    if mesh.shape_tuple != sharding.mesh.shape_tuple:
        raise InputError(
            f"expected a sharding that names devices, found one on {sharding.mesh}. "
            "Make this call under jax.set_mesh, or give the leaf a concrete mesh."
        )
    return NamedSharding(mesh, sharding.spec, memory_kind=sharding.memory_kind)


def _abstract_spec(leaf: jax.ShapeDtypeStruct) -> ShardedSpec:
    sharding = resolve_sharding(leaf)
    too_wide = leaf.dtype in dtypes.DTYPE_NAMES and not jax_holds(leaf.dtype)
    return _checked_spec(leaf.shape, leaf.dtype, sharding, too_wide and sharding is None)


@functools.lru_cache(maxsize=4096)
def _checked_spec(
    shape: Shape, dtype: Any, sharding: Sharding | None, on_host: bool
) -> ShardedSpec:
    if dtype not in dtypes.DTYPE_NAMES:
        raise InputError(
            f"expected a numeric or bool dtype in native byte order, found {dtype}. "
            "Convert it (a PRNG key with jax.random.key_data), or leave it out."
        )
    if len(shape) > MAX_AXES:
        raise InputError(f"expected at most {MAX_AXES} axes, found {len(shape)}. Reshape it.")
    if sharding is not None:
        if not isinstance(sharding, NamedSharding) and sharding.num_devices > 1:
            raise InputError(f"expected a NamedSharding, found {sharding}. Use jax.device_put.")
        if sharding.memory_kind not in (None, "device"):
            raise InputError(
                f"expected device memory, found {sharding.memory_kind}. Use jax.device_put."
            )
        try:
            sharding.shard_shape(shape)
        except ValueError as error:
            raise InputError(f"expected a sharding that divides shape {shape}: {error}") from None
    spec = intern_spec(shape, np.dtype(dtype), sharding, on_host)
    if spec.shard_size > MAX_SHARD_WORDS:
        raise InputError(
            f"expected at most {MAX_SHARD_WORDS} words in a shard, found {spec.shard_size}. "
            "Shard the leaf over more devices, or split it."
        )
    return spec


def num_shards(sharding: NamedSharding, entry: Any) -> int:
    """Into how many shards an entry of a ``PartitionSpec`` cuts its axis."""
    return math.prod(sharding.mesh.shape[name] for name in mesh_axes(entry))


def mesh_axes(entry: Any) -> tuple[str, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def jax_holds(dtype: np.dtype) -> bool:
    """False for a 64-bit type while x64 is off, which JAX would cut to 32 bits."""
    return jax.dtypes.canonicalize_dtype(dtype) == dtype
