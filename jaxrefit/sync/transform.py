"""A Subscriber's ``transform``: the store's weights, kept as they are and mapped to a server's."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from flax import traverse_util
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxrefit.arrays.sharding import ShardedSpec
from jaxrefit.arrays.transfers import as_integers, from_integers, own_settings
from jaxrefit.arrays.weights import flatten
from jaxrefit.core.dtypes import Shape
from jaxrefit.core.errors import InputError
from jaxrefit.core.paths import Path
from jaxrefit.core.schema import Schema
from jaxrefit.sync.arguments import check_jax_holds
from jaxrefit.sync.narrowing import Narrowing
from jaxrefit.sync.runner import Runner, Value
from jaxrefit.sync.target import Target

_ADVICE = "The transform must give the server's paths, shapes and dtypes. End it with conform."


class ServerTransform:
    """Holds a copy of the store's weights, and makes a server's weights from it.

    A pull calls ``stored``, brings that copy to a version as it would any weights, and then calls
    ``serve``. So deltas stay sparse and are verified against the digest that was published.
    """

    def __init__(self, function: Callable[[Any], Any]) -> None:
        if not callable(function):
            raise InputError(
                f"transform: expected a function of the store's weights, found {function!r:.80}."
            )
        self._function = function
        self._plan: _Plan | None = None
        self._target: Target | None = None  # The weights of the pull that is under way.
        self._copy: dict[Path, Any] = {}
        self._sums: np.ndarray | None = None  # Of the copy, when the served leaves were made.
        self._served: list[weakref.ref[jax.Array] | None] = []

    def stored(self, weights: Any, schema: Schema, source: str) -> dict[Path, Any]:
        """The copy, to be donated. It raises if the transform would not give ``weights``' leaves.

        ``schema`` is that of the version to be pulled, and ``source`` names it for errors.
        """
        self._target = Target(weights)
        tree = self._target.tree
        if self._plan is None or self._plan.key != (schema, tree.paths, tree.specs):
            with own_settings():
                plan = _Plan(self._function, schema, self._target, source)
            if self._plan is None or plan.abstract != self._plan.abstract:
                self._copy = {}
            self._plan, self._sums = plan, None
        # A pull that failed may have used up some leaves. The next one then loads an anchor.
        alive = {path: leaf for path, leaf in self._copy.items() if not leaf.is_deleted()}
        return self._plan.abstract | alive

    def serve(self, copy: dict[Path, Any], sums: np.ndarray, *, donate: bool) -> Any:
        """The weights that ``stored`` was given, with the leaves redone whose inputs changed.

        ``sums`` are the digest's for each leaf of ``copy``, added up over all processes.
        """
        plan, target = self._plan, self._target
        assert plan is not None and target is not None
        self._copy, self._target = copy, None
        if self._sums is None:
            parts = plan.parts
        else:
            changed = set(np.flatnonzero((sums != self._sums).any(axis=1)).tolist())
            changed |= plan.runner.mutable_inputs
            pairs = zip(plan.numbers.tolist(), target.leaves, self._served, strict=True)
            foreign = {number for number, leaf, ref in pairs if ref is None or ref() is not leaf}
            parts = [
                part
                for part in plan.parts
                if not (changed.isdisjoint(part.inputs) and foreign.isdisjoint(part.results))
            ]
        batches = plan.runner.run_in_batches(parts, flatten(copy).leaves, target.tree.scratch_bytes)
        with own_settings():
            weights = target.write(
                plan.numbers,
                map(plan.reshard, batches),
                donate=donate,
                sources=plan.runner.captured,
            )
        # A NumPy leaf can be written to behind our back, so it is always redone.
        self._served = [weakref.ref(x) if isinstance(x, jax.Array) else None for x in target.leaves]
        self._sums = sums.copy()
        return weights

    def close(self) -> None:
        self._plan, self._target, self._copy = None, None, {}


class _Plan:
    """How to make one kind of served weights from one kind of stored ones.

    Attributes:
        abstract: The copy's leaves, each under its first path, in the order of ``flatten``.
        numbers: For each served leaf, the number of the transform's result that it holds.
    """

    def __init__(
        self, function: Callable[[Any], Any], schema: Schema, target: Target, source: str
    ) -> None:
        tree = target.tree
        self.key = schema, tree.paths, tree.specs
        mesh = _auto_mesh(tree.specs)
        stored = sorted(schema.leaves, key=lambda leaf: leaf.paths[0])
        self.abstract = {}
        for leaf in stored:
            check_jax_holds(leaf.dtype, leaf.paths[0], "transform")
            sharding = None if mesh is None else _spread(leaf.shape, mesh)
            shape = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)
            self.abstract[leaf.paths[0]] = shape

        def transform(leaves: list[Any]) -> Any:
            named = {path: x for info, x in zip(stored, leaves, strict=True) for path in info.paths}
            return function(named[()] if () in named else traverse_util.unflatten_dict(named))

        self.runner = Runner(transform, list(self.abstract.values()), Narrowing(None), "transform")
        self.numbers = self.runner.schema.match(tree.schema, f"the transform of {source}", _ADVICE)
        self.parts = self.runner.parts(tree.scratch_bytes)
        self._shardings = {}
        for number, sharded in zip(self.numbers.tolist(), tree.specs, strict=True):
            if mesh is not None and _auto_mesh([sharded]) == mesh:
                spec = getattr(sharded.sharding, "spec", PartitionSpec())
                self._shardings[number] = NamedSharding(mesh, spec)

    def reshard(self, batch: list[Value]) -> list[Value]:
        """Shards each value as its served leaf is. ``device_put`` might go through the host."""
        for n, (number, array, _) in enumerate(batch):
            sharding = self._shardings.get(number)
            if sharding is None or not isinstance(array, jax.Array) or not array.size:
                continue
            if not sharding.is_equivalent_to(array.sharding, array.ndim):
                moved = _mover(sharding)(as_integers(array))
                batch[n] = Value(number, from_integers(moved, array.dtype), True)
        return batch


@functools.lru_cache(maxsize=256)
def _mover(sharding: NamedSharding) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(lambda array: array, out_shardings=sharding)


def _auto_mesh(specs: Sequence[ShardedSpec]) -> Mesh | None:
    """The largest leaf's devices. The axes are Auto, since a transform knows nothing of them."""
    sizes = [(x.sharding.num_devices, x.nbytes) if x.sharding else (0, 0) for x in specs]
    sharding = specs[sizes.index(max(sizes))].sharding if specs else None
    if sharding is None:
        return None
    if not isinstance(sharding, NamedSharding):
        return Mesh(np.array(list(sharding.device_set)), ("device",), axis_types=(AxisType.Auto,))
    mesh: Any = sharding.mesh
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def _spread(shape: Shape, mesh: Mesh) -> NamedSharding:
    """Shards a leaf over as many of the mesh's axes as divide it, so that replicas cost little."""
    lengths, spec = list(shape), [tuple[str, ...]() for _ in shape]
    for name, size in mesh.shape.items():
        axis = next((axis for axis, n in enumerate(lengths) if n and n % size == 0), None)
        if size > 1 and axis is not None:
            lengths[axis] //= size
            spec[axis] += (name,)
    return NamedSharding(mesh, PartitionSpec(*(names or None for names in spec)))
