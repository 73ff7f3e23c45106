"""A refit within one process: whole leaves go from one mesh to another, with no store."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.experimental.layout import Format
from jax.sharding import Sharding
from jax.typing import DTypeLike

from jaxrefit.arrays.sharding import Array, ShardedSpec
from jaxrefit.arrays.transfers import own_settings, to_host
from jaxrefit.arrays.tree import Tree
from jaxrefit.arrays.weights import Flat, flatten
from jaxrefit.core.dtypes import Shape
from jaxrefit.core.errors import InputError, PartialWriteError, check_flag
from jaxrefit.core.threads import deferring_interrupts
from jaxrefit.delta.donation import donatable
from jaxrefit.infra.lora.scales import ScaleCheck, holds_adapters, lora_scales
from jaxrefit.sync.narrowing import Narrowing
from jaxrefit.sync.tracing import Arguments, Part, TracedTransform, within_budget

Weights = TypeVar("Weights")

# For each export function, its latest traces. As with jax.jit, they last as long as it does.
_traces: weakref.WeakKeyDictionary[Any, list[tuple[Any, TracedTransform, list[Part]]]] = (
    weakref.WeakKeyDictionary()
)
_TRACES_KEPT = 4

_scale_check = ScaleCheck()


class Value(NamedTuple):
    """A new value for the served leaves that hold the source's leaf ``number``.

    It ``is_temporary`` if it was computed for this purpose, and so may become a leaf uncopied.
    """

    number: int
    array: Array
    is_temporary: bool


def copy_weights(
    source: Any,
    served: Weights,
    *,
    export: Callable[[Any], Any] | None = None,
    dtype: DTypeLike | Mapping[str, DTypeLike | None] | None = None,
    donate: bool = False,
) -> Weights:
    """Gives ``served`` the bits of ``source``, when one process holds both.

    The result is what a ``Publisher`` with this ``export`` and ``dtype`` and then a ``Subscriber``
    would give, but whole leaves move from device to device, with no store and no baseline.

    Args:
        source: The trainer's weights: a pytree, an ``nnx.State`` or an ``nnx.Module``. They may be
            donated or mutated as soon as this returns.
        served: The server's weights, on any mesh. Leaves may be ``jax.ShapeDtypeStruct``.
        export: A jittable function from the trainer's weights to the served ones. Pass the same
            function each time, since each new one is traced and compiled again.
        dtype: Narrows wider floating leaves to this, after ``export``, as in a ``Publisher``.
        donate: Whether to free the arrays of ``served`` as their successors are made. The call
            then needs room for only one batch, a sixteenth of the weights or one leaf.

    Returns:
        The same kind of weights as ``served``, each leaf with its own sharding and memory layout.
        A module is updated in place.

    Raises:
        RefitError: ``served`` is as it was, unless the error is a ``PartialWriteError``.
        KeyboardInterrupt: Ctrl-C waits for a copy that has begun. With ``donate``, the
            interrupt then has the result as ``.weights``.

    >>> import jax.numpy as jnp
    >>> trainer, server = {"w": jnp.arange(3.0)}, {"w": jnp.zeros(3, jnp.bfloat16)}
    >>> copy_weights(trainer, server, dtype="bfloat16", donate=True)
    {'w': Array([0, 1, 2], dtype=bfloat16)}
    """
    donate, narrowing = check_flag("donate", donate), Narrowing(dtype)
    if export is not None and not callable(export):
        raise InputError(f"export: expected a function of the weights, found {export!r:.80}.")
    target = Target(served)
    if not target.tree.paths:
        raise InputError("served: expected at least one array, found none.")
    if holds_adapters(target.tree.schema):  # Only then, since it walks both models.
        _scale_check.compare(lora_scales(source), served, target.tree.schema)
    budget = target.tree.scratch_bytes
    with own_settings():
        if export is None:
            tree = Tree.of(flatten(source), may_span=True)
            leaves, specs = tree.leaves, narrowing(tree.paths, tree.specs)
            schema = Tree(tree.paths, specs, leaves).schema
            batches = _cast(leaves, specs, budget)
        else:
            arguments = Arguments.of(source)
            traced, parts = _trace(export, arguments, dtype, budget)
            leaves, schema = arguments.leaves, traced.schema
            batches = run_parts(traced, parts, leaves, budget)
        numbers = schema.match(target.tree.schema, "the source" if export is None else "the export")
    result = None
    try:
        with deferring_interrupts(), own_settings():
            result = target.write(numbers, batches, donate=donate, sources=leaves)
    except KeyboardInterrupt as interrupt:
        if donate and result is not None:
            interrupt.weights = result  # type: ignore[attr-defined]
            interrupt.add_note("The weights were donated. Its .weights replace them.")
        raise
    return result


def run_parts(
    traced: TracedTransform, parts: Sequence[Part], leaves: Sequence[Any], budget: int
) -> Iterator[list[Value]]:
    """The results of ``parts``, in batches of one part or of at most ``budget`` bytes."""
    sizes = [int(np.prod(leaf.shape)) * leaf.dtype.itemsize for leaf in traced.schema.leaves]
    part_sizes = {n: sum(sizes[result] for result in part.results) for n, part in enumerate(parts)}
    for run in within_budget(part_sizes, budget):
        yield [
            Value(number, array, parts[n].program is not None)
            for n in run
            for number, array in traced.run(parts[n], leaves)
        ]


class Target:
    """A server's weights, whose leaves are replaced a batch at a time.

    Attributes:
        leaves: The current leaves, in the order of ``tree``.
    """

    def __init__(self, weights: Any) -> None:
        self._flat: Flat = flatten(weights)
        self.tree = Tree.of(self._flat, allow_abstract=True, may_span=True)
        self.leaves = list(self._flat.leaves)
        self._has_donated = False

    def write(
        self,
        numbers: np.ndarray,
        batches: Iterable[list[Value]],
        *,
        donate: bool,
        sources: Sequence[Any] = (),
    ) -> Any:
        """Returns the weights with the new values. Leaves that get none are kept.

        Args:
            numbers: For each leaf here, the number of the source's leaf that it holds.
            sources: Arrays that must survive, even if they share memory with donated leaves.
        """
        holders = defaultdict(list)
        for index, number in enumerate(numbers.tolist()):
            holders[number].append(index)
        freeable = self._freeable(sources) if donate else set()
        try:
            for batch in batches:
                self._write_batch(batch, holders, freeable)
                batch.clear()  # Frees the temporaries before the next batch is made.
        except BaseException as error:
            if not self._has_donated:
                raise
            for index, leaf in enumerate(self.leaves):
                if isinstance(leaf, jax.Array) and leaf.is_deleted():
                    self.leaves[index] = self.tree.specs[index].abstract()
            weights = self._flat.rebuild(self.leaves)
            if not isinstance(error, Exception):
                raise
            raise PartialWriteError(
                f"The weights were donated and written to before this failure: {error}\n"
                "Do not serve them. Make the call again with this error's .weights to repair them.",
                weights,
            ) from error
        return self._flat.rebuild(self.leaves)

    def _freeable(self, sources: Sequence[Any]) -> set[int]:
        """The leaves whose memory holds none of ``sources``, and no state that is not a weight."""
        arrays = {n: leaf for n, leaf in enumerate(self.leaves) if isinstance(leaf, jax.Array)}
        devices = _devices(arrays.values())
        others = [x for x in (*sources, *self._flat.others) if _is_live(x)]
        if devices.isdisjoint(_devices(others)):  # Looking at every shard would take longer.
            return set(arrays)
        free = donatable([*arrays.values(), *others])
        return {index for index, is_free in zip(arrays, free, strict=False) if is_free}

    def _write_batch(
        self, batch: list[Value], holders: Mapping[int, list[int]], freeable: Collection[int]
    ) -> None:
        indices, arrays, may_alias = [], [], []
        for number, array, is_temporary in batch:
            for index in holders[number]:
                indices.append(index)
                arrays.append(array)
                may_alias.append(is_temporary and len(holders[number]) == 1)
        layouts = [_memory_layout(self._flat.leaves[index]) for index in indices]
        for index in indices:
            if index in freeable and not self.leaves[index].is_deleted():
                self._has_donated = True
                self.leaves[index].delete()
        placed = _place(arrays, [self.tree.specs[index] for index in indices], may_alias)
        for index, array, layout in zip(indices, placed, layouts, strict=True):
            if layout is not None and _memory_layout(array) != layout:
                array = jax.device_put(array, Format(layout, array.sharding))
            self.leaves[index] = array
        if any(value.is_temporary for value in batch):  # Or those of all batches would pile up.
            jax.block_until_ready([self.leaves[index] for index in indices])


def _place(arrays: list[Any], specs: list[ShardedSpec], may_alias: list[bool]) -> list[Any]:
    """The arrays where ``specs`` want them. One call moves all, so that the transfers overlap."""
    placed = list(map(_prepared, arrays, specs, may_alias))
    moving = [n for n, spec in enumerate(specs) if not spec.on_host]
    moved = jax.device_put(
        [placed[n] for n in moving],
        [specs[n].sharding for n in moving],
        may_alias=[may_alias[n] or not isinstance(placed[n], jax.Array) for n in moving],
    )
    for n, array in zip(moving, moved, strict=True):
        placed[n] = array
    return placed


def _prepared(array: Any, spec: ShardedSpec, may_alias: bool) -> Any:
    """What to hand to ``device_put``, so that the result shares nothing with the caller's array."""
    if not isinstance(array, jax.Array):  # On CPU, JAX would keep using the caller's memory.
        return np.array(array)
    if spec.sharding is None:  # Only a trip through the host frees a committed array.
        return np.array(to_host(array)) if spec.on_host or array.committed else array
    if may_alias or _has_same_shards(array.sharding, spec.sharding, array.shape):
        return array
    # To change a sharding, JAX reuses the shards that are in place whatever may_alias says, and
    # leaves a host copy cached in its input. So it gets an array that nobody else holds.
    if not array.sharding.device_set.isdisjoint(spec.sharding.device_set):
        return jax.device_put(array, array.sharding, may_alias=False)
    shards = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(
        array.shape, array.sharding, shards, dtype=array.dtype
    )


@functools.lru_cache(maxsize=4096)
def _has_same_shards(first: Sharding, second: Sharding, shape: Shape) -> bool:
    """Whether each device of ``first`` would send its shard, as it is, to one of ``second``."""
    sent, received = (list(x.devices_indices_map(shape).values()) for x in (first, second))
    return sent == received


def _memory_layout(leaf: Any) -> Any:
    """The order of a leaf's axes in memory, which a server may have been compiled for."""
    return None if isinstance(leaf, np.ndarray) else leaf.format.layout


def _cast(
    leaves: Sequence[Array], specs: Sequence[ShardedSpec], budget: int
) -> Iterator[list[Value]]:
    for run in within_budget({n: spec.nbytes for n, spec in enumerate(specs)}, budget):
        yield [
            Value(n, leaves[n], False)
            if leaves[n].dtype == specs[n].dtype
            else Value(n, leaves[n].astype(specs[n].dtype), True)
            for n in run
        ]


def _trace(
    export: Callable[[Any], Any], arguments: Arguments, dtype: Any, budget: int
) -> tuple[TracedTransform, list[Part]]:
    key = arguments.key, repr(dtype), budget
    try:
        known = _traces.setdefault(export, [])
    except TypeError:  # Some callables have no hash, or take no weak reference.
        known = []
    for other, traced, parts in known:
        if other == key:
            return traced, parts
    traced = TracedTransform(
        lambda tracers: export(arguments.rebuild(tracers)), arguments.leaves, Narrowing(dtype)
    )
    known[:] = [(key, traced, traced.parts(budget)), *known[: _TRACES_KEPT - 1]]
    return known[0][1:]


def _is_live(leaf: Any) -> bool:
    is_array = isinstance(leaf, jax.Array) and not leaf.is_deleted()
    return is_array and not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.extended)


def _devices(arrays: Iterable[jax.Array]) -> set[Any]:
    return {device for sharding in {x.sharding for x in arrays} for device in sharding.device_set}
