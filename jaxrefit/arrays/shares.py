"""A process's share of weights that span several processes.

The shards of a leaf that lie here are stacked, with no copy, into an array on this process's own
devices. So no program spans processes, and each takes as many rounds as its own changes need.
"""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import xxhash
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrefit.arrays.jax_compat import key_value_client
from jaxrefit.arrays.programs import own_context
from jaxrefit.arrays.sharding import ShardedSpec, Window
from jaxrefit.arrays.tree import Tree
from jaxrefit.arrays.weights import flatten
from jaxrefit.core.boxes import Box, box_at, whole
from jaxrefit.core.dtypes import Shape, words_per_element
from jaxrefit.core.errors import InputError
from jaxrefit.core.group import DEFAULT_TIMEOUT, Group
from jaxrefit.core.paths import format_path
from jaxrefit.wire.layout import replica_factor


class _Shard(NamedTuple):
    origin: Shape
    devices: tuple[Any, ...]
    processes: tuple[int, ...]


def placement(tree: Tree, processes: tuple[int, ...]) -> str:
    """A fingerprint of who holds what, on which the processes must agree."""
    if not processes:
        return ""
    hashed = xxhash.xxh3_64(tree.schema.canonical)
    for spec, paths in zip(tree.specs, tree.paths, strict=True):
        holders, spread = _spread(spec) if spec.spans else (processes, b"local")
        if holders != processes:
            raise InputError(
                f"{format_path(paths[0])}: expected a leaf on the processes {processes}, as "
                f"the first weights were, found one on {holders}. Put all leaves on one set."
            )
        hashed.update(spread)
    return hashed.hexdigest()


def held_share(tree: Tree, processes: tuple[int, ...]) -> Tree:
    """All that this process holds. The sums of everyone's share add up to those of the tree."""
    if not processes:
        return tree
    specs = [_held(spec, processes) for spec in tree.specs]
    return Tree(tree.paths, specs, list(map(_view, tree.leaves, tree.specs, specs)))


def owned_share(tree: Tree, processes: tuple[int, ...]) -> Tree:
    """What this process sends, so that each word is in one share and the shares are about equal.

    It fetches every batch now, since an ``export`` has collectives that all must run in step.
    """
    if not processes:
        return tree
    specs = _owned(tuple(tree.specs), processes)
    leaves: list[Any] = [None] * len(specs)
    for batch in tree.batches:
        for i, leaf in zip(batch.indices, tree.fetch(batch), strict=True):
            if specs[i].nbytes:
                leaves[i] = _view(leaf, batch.spec, specs[i])
    return Tree(tree.paths, specs, leaves)


def rejoin(leaf: Any, spec: ShardedSpec) -> Any:
    """The leaf of ``spec`` whose held share is ``leaf``."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return spec.abstract()
    return _restack(leaf, spec) if spec.spans and spec.nbytes else leaf


def holdings_of(spec: ShardedSpec, processes: tuple[int, ...]) -> list[tuple[int, Box]]:
    """Each box of a leaf's words that a process holds, after the number of that process."""
    if not spec.spans:
        return [(process, whole(spec.word_shape)) for process in processes]
    holdings = []
    for shard in _shards(spec):
        box = box_at(shard.origin, spec.shard_shape)
        holdings += [(process, box) for process in shard.processes]
    return holdings


def _view(leaf: Any, whole: ShardedSpec, share: ShardedSpec) -> Any:
    if not (whole.spans and whole.nbytes):
        return leaf
    return share.abstract() if isinstance(leaf, jax.ShapeDtypeStruct) else _restack(leaf, share)


def _restack(array: jax.Array, spec: ShardedSpec) -> jax.Array:
    assert spec.sharding is not None
    devices = spec.sharding.addressable_devices
    with own_context(spec):
        buffers = [shard.data for shard in array.addressable_shards if shard.device in devices]
        return jax.make_array_from_single_device_arrays(spec.shape, spec.sharding, buffers)


@functools.lru_cache(maxsize=1024)
def _shards(spec: ShardedSpec) -> list[_Shard]:
    assert spec.sharding is not None
    holders: dict[Shape, list[Any]] = defaultdict(list)
    for device, index in spec.sharding.devices_indices_map(spec.shape).items():
        *leading, last = [axis.start or 0 for axis in index] or [0]
        holders[(*leading, last * words_per_element(spec.dtype))].append(device)
    return [
        _Shard(origin, tuple(devices), tuple(sorted({d.process_index for d in devices})))
        for origin, devices in sorted(holders.items())
    ]


@functools.lru_cache(maxsize=1024)
def _spread(spec: ShardedSpec) -> tuple[tuple[int, ...], bytes]:
    shards = _shards(spec)
    rows = [(shard.origin, [device.id for device in shard.devices]) for shard in shards]
    processes = sorted({process for shard in shards for process in shard.processes})
    return tuple(processes), xxhash.xxh3_64_digest(repr(rows).encode())


@functools.lru_cache(maxsize=1024)
def _held(spec: ShardedSpec, processes: tuple[int, ...]) -> ShardedSpec:
    if not spec.nbytes:
        return spec
    if not spec.spans:  # Every process has a copy.
        origins = tuple(map(tuple, spec.starts.tolist()))
        factors = (_factor(processes),) * spec.shards
        return dataclasses.replace(spec, window=Window(spec.shape, origins, factors))
    here = [(shard, devices) for shard in _shards(spec) if (devices := _local(shard))]
    # A mesh is rectangular, so a shard with more replicas here than another takes several rows.
    width = math.gcd(*(len(devices) for _, devices in here))
    rows = [
        (shard.origin, devices[n : n + width], 0 if n else _factor(shard.processes))
        for shard, devices in here
        for n in range(0, len(devices), width)
    ]
    return _stacked(spec, rows)


def _factor(holders: tuple[int, ...]) -> int:
    """How often this process counts a shard that all ``holders`` have."""
    return replica_factor(holders.index(jax.process_index()), len(holders))


@functools.lru_cache(maxsize=16)
def _owned(specs: tuple[ShardedSpec, ...], processes: tuple[int, ...]) -> list[ShardedSpec]:
    """Shards with the same holders go together, to the holder with the least so far."""
    lots = []
    for i, spec in enumerate(specs):
        if spec.spans:
            by_holders = defaultdict(list)
            for shard in _shards(spec):
                by_holders[shard.processes].append(shard)
            size = spec.nbytes // spec.shards
            lots += [(size * len(some), i, holders, some) for holders, some in by_holders.items()]
        else:
            lots.append((spec.nbytes, i, processes, []))
    loads = dict.fromkeys(processes, 0)
    mine: dict[int, list[_Shard]] = {}
    for size, i, holders, shards in sorted(lots, key=lambda lot: (len(lot[2]) > 1, -lot[0])):
        owner = min(holders, key=loads.__getitem__)
        loads[owner] += size
        if size and owner == jax.process_index():
            mine.setdefault(i, []).extend(shards)

    def share(i: int, spec: ShardedSpec) -> ShardedSpec:
        if i not in mine:
            return ShardedSpec((0,), spec.dtype, window=Window(spec.shape, (), ()))
        if not spec.spans:
            return spec
        return _stacked(spec, [(shard.origin, _local(shard)[:1], 1) for shard in mine[i]])

    return [share(i, spec) for i, spec in enumerate(specs)]


def _local(shard: _Shard) -> list[Any]:
    me = jax.process_index()
    return [device for device in shard.devices if device.process_index == me]


def _stacked(spec: ShardedSpec, rows: Sequence[tuple[Shape, list[Any], int]]) -> ShardedSpec:
    origins, devices, factors = zip(*rows, strict=True)
    shape = spec.local_shape
    sharding = NamedSharding(
        Mesh(np.array(devices), ("shard", "replica")),
        PartitionSpec("shard") if shape else PartitionSpec(),
    )
    stacked = (len(rows) * shape[0], *shape[1:]) if shape else ()
    window = Window(spec.shape, origins, factors)
    return dataclasses.replace(spec, shape=stacked, sharding=sharding, window=window)


def processes_of(weights: Any) -> tuple[int, ...]:
    """The processes of the first leaf that spans several, or none. It checks nothing else."""
    if jax.process_count() == 1:
        return ()
    for leaf in flatten(weights).leaves:
        if isinstance(leaf, jax.core.Tracer):
            continue
        sharding = getattr(leaf, "sharding", None)
        if isinstance(sharding, jax.NamedSharding):
            mesh = sharding.mesh
            if not (isinstance(mesh, jax.sharding.Mesh) or mesh.empty):
                mesh = jax.sharding.get_mesh()
            devices = () if mesh.empty else mesh.devices.flat  # type: ignore[union-attr]
            processes = sorted({device.process_index for device in devices})
            if len(processes) > 1 and jax.process_index() in processes:
                return tuple(processes)
    return ()


def group_for_weights(group: Group, weights: Any) -> Group:
    """``group``, unless it is alone and the weights span processes."""
    return join(group, processes_of(weights)) if group.alone else group


def all_processes(purpose: str, timeout: float = DEFAULT_TIMEOUT) -> Group:
    """A group of every process of the program."""
    count = jax.process_count()
    return join(Group(purpose, timeout), range(count) if count > 1 else ())


def join(group: Group, processes: Sequence[int]) -> Group:
    """A group like ``group`` of some processes of ``jax.distributed``, if there are any."""
    return group.joined(processes, key_value_client(), jax.process_index()) if processes else group
