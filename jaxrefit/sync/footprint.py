"""What a publisher and a subscriber will hold, worked out from shapes before anything runs."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxrefit.arrays.sharding import ShardedSpec
from jaxrefit.arrays.tree import Structure
from jaxrefit.arrays.weights import flatten
from jaxrefit.core.errors import InputError, check_choice, check_count, check_flag, shown
from jaxrefit.core.paths import Path, format_path
from jaxrefit.core.reports import Table, Tabular
from jaxrefit.delta.baseline import BASELINES
from jaxrefit.delta.reading import is_in_host_memory
from jaxrefit.store.parts import bytes_under_way, download_memory
from jaxrefit.sync.arguments import Arguments
from jaxrefit.sync.narrowing import Narrowing

# A program's temporaries and results on an accelerator, as a share of its batch.
_PROGRAM_SCRATCH = 0.25
_TABLE_BYTES = 8  # Of one change, on the host.


@dataclasses.dataclass(frozen=True, kw_only=True)
class MemoryEstimate(Tabular):
    """The peak bytes of each side of a refit. It prints as a table.

    Attributes:
        publisher_device: What a publisher adds to the trainer's own weights, on each device.
        publisher_host: What it holds on each host.
        subscriber_device: The served weights and what a subscriber adds to them, on each device.
        subscriber_host: What it holds on each host.
    """

    publisher_device: int
    publisher_host: int
    subscriber_device: int
    subscriber_host: int

    def _table(self) -> Table:
        rows = [
            ("publisher", f"{self.publisher_device:,}", f"{self.publisher_host:,}"),
            ("subscriber", f"{self.subscriber_device:,}", f"{self.subscriber_host:,}"),
        ]
        return Table(rows, ("peak bytes", "on each device", "on each host"))


class _Sizes(NamedTuple):
    """The served weights, as one side holds them. All but the last three are in bytes.

    Attributes:
        total: All the leaves, each once.
        device: What one device holds.
        host: What one host's devices hold, with each shard once.
        batch: The largest batch, on one device.
        bundle: The largest bundle, on one device.
        host_memory: Whether the devices are CPUs, whose arrays the host reads in place.
    """

    total: int
    device: int
    host: int
    batch: int
    bundle: int
    hosts: int
    elements_per_byte: float
    host_memory: bool

    @property
    def host_batch(self) -> int:
        return self.batch * self.host // max(self.device, 1)


class _Peak(NamedTuple):
    """The most bytes that one side holds on a device, and on a host."""

    device: float
    host: float


def estimate_memory(
    weights: Any,
    served: Any = None,
    *,
    dtype: DTypeLike | Mapping[str, DTypeLike | None] | None = None,
    export: Callable[[Any], Any] | None = None,
    baseline: str = "device",
    donate: bool = True,
    has_transform: bool = False,
    density: float = 0.01,
    devices_per_host: int | None = None,
) -> MemoryEstimate:
    """Estimates the peak memory of a ``Publisher`` and a ``Subscriber``, anchors included.

    Nothing is allocated or compiled, and the meshes may be abstract, so a laptop can size a pod.
    The libraries themselves and their compiled programs are left out.

    Args:
        weights: The trainer's weights, which may be abstract, with their shardings.
        served: The server's. None stands for what is published, sharded as in the trainer.
        dtype: As in a ``Publisher``.
        export: As in a ``Publisher``. Its results are taken to be split as evenly as its inputs.
        baseline: As in a ``Publisher``. The pages of ``"mmap"`` count as the host's.
        donate: As in ``Subscriber.pull``.
        has_transform: Whether the subscriber has a ``transform``, and so a copy of its own.
        density: The share of the elements that a step changes.
        devices_per_host: None takes it from a mesh that names devices, or else assumes one host.

    >>> import jax.numpy as jnp
    >>> rows = jax.NamedSharding(jax.sharding.AbstractMesh((64,), ("x",)), jax.P("x"))
    >>> weights = [jax.ShapeDtypeStruct((8192, 8192), jnp.float32, sharding=rows)] * 512
    >>> estimate = estimate_memory(weights, dtype="bfloat16", devices_per_host=8)
    >>> f"{estimate.publisher_device / 1e9:.1f} GB"
    '1.1 GB'
    """
    check_choice("baseline", baseline, BASELINES)
    donate = check_flag("donate", donate)
    has_transform = check_flag("has_transform", has_transform)
    if not (isinstance(density, int | float) and 0 <= density <= 1):
        raise InputError(f"density: expected a share from 0 to 1, found {shown(density)}.")
    if devices_per_host is not None:
        devices_per_host = check_count("devices_per_host", devices_per_host, 1)

    source = _leaves_of(weights)
    published = source if export is None else _exported(weights, source, export)
    dtypes = Narrowing(dtype).dtypes([x.paths for x in published], [x.dtype for x in published])
    is_cast = dtypes != [leaf.dtype for leaf in published]
    published = [leaf._replace(dtype=x) for leaf, x in zip(published, dtypes, strict=True)]
    sender = _sizes(published, devices_per_host)
    receiver = sender if served is None else _sizes(_leaves_of(served), devices_per_host)
    publisher = _publisher(sender, baseline, density, is_cast, export is not None)
    subscriber = _subscriber(receiver, sender.total, density, donate, has_transform)
    return MemoryEstimate(
        publisher_device=int(publisher.device),
        publisher_host=int(publisher.host),
        subscriber_device=int(subscriber.device),
        subscriber_host=int(subscriber.host),
    )


def _publisher(
    sizes: _Sizes, baseline: str, density: float, is_cast: bool, has_export: bool
) -> _Peak:
    share = sizes.total // sizes.hosts  # Each word is sent by one host.
    is_on_devices = baseline == "device" and not sizes.host_memory
    device = float(sizes.device if is_on_devices else 0)
    host = float(0 if is_on_devices else share)

    if has_export and sizes.hosts > 1:
        # The export's collectives must all run in step, so all its results exist at once.
        device += sizes.device
    elif sizes.host_memory and has_export:
        device += min(2 * sizes.bundle, sizes.device)  # The next is made while one is compared.
    elif sizes.host_memory and is_cast:
        device += sizes.bundle  # The check of a delta casts one at a time.
    elif has_export:
        device += sizes.batch
    if not sizes.host_memory:
        device += sizes.batch * (_PROGRAM_SCRATCH if is_on_devices else 1 + _PROGRAM_SCRATCH)

    # An anchor leaves the devices a batch at a time. A delta's tables have a bound of their own.
    anchor = 2 * bytes_under_way(share) + (0 if sizes.host_memory else sizes.host_batch)
    delta = min(_TABLE_BYTES * density * share * sizes.elements_per_byte, share / 4)
    return _Peak(device, host + max(anchor, delta))


def _subscriber(
    sizes: _Sizes, published: int, density: float, donate: bool, has_transform: bool
) -> _Peak:
    # On CPU the leaves of an anchor's batch share memory, which lasts until all are replaced.
    batches = 2 if sizes.host_memory else 1
    device = float(sizes.device + (batches * sizes.batch if donate else sizes.device))
    if has_transform:
        device += published * sizes.device / max(sizes.total, 1)

    anchor = bytes_under_way(published) + (0 if sizes.host_memory else sizes.host_batch)
    delta = min(_TABLE_BYTES * density * sizes.host * sizes.elements_per_byte, sizes.host / 4)
    return _Peak(device, download_memory(published, sizes.hosts) + max(anchor, delta))


class _Leaf(NamedTuple):
    """``share`` is how much of the leaf one device holds."""

    paths: tuple[Path, ...]
    shape: tuple[int, ...]
    dtype: np.dtype
    sharding: Any
    share: float

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def _leaves_of(weights: Any) -> list[_Leaf]:
    flat = flatten(weights)
    leaves = []
    for paths, leaf in zip(flat.paths, flat.leaves, strict=True):
        if not isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
            raise InputError(
                f"{format_path(paths[0])}: expected an array or a jax.ShapeDtypeStruct, found "
                f"{type(leaf).__name__}. Leave it out."
            )
        sharding = getattr(leaf, "sharding", None)
        if getattr(getattr(sharding, "mesh", None), "empty", False):
            sharding = None
        shard_shape = leaf.shape if sharding is None else sharding.shard_shape(leaf.shape)
        share = math.prod(shard_shape) / max(math.prod(leaf.shape), 1)
        leaves.append(_Leaf(paths, leaf.shape, np.dtype(leaf.dtype), sharding, share))
    if not leaves:
        raise InputError("weights: expected at least one array, found none.")
    return leaves


def _exported(weights: Any, source: Sequence[_Leaf], export: Callable[[Any], Any]) -> list[_Leaf]:
    arguments = Arguments.of(weights, allow_abstract=True)
    paths: list[tuple[Path, ...]] = []

    def run(leaves: list[Any]) -> list[Any]:
        served = flatten(export(arguments.rebuild(leaves)))
        paths[:] = served.paths
        return served.leaves

    results = jax.eval_shape(run, arguments.leaves)
    share = sum(x.nbytes * x.share for x in source) / max(sum(x.nbytes for x in source), 1)
    sharding = max(source, key=lambda leaf: leaf.nbytes).sharding
    pairs = zip(paths, results, strict=True)
    return [_Leaf(names, x.shape, np.dtype(x.dtype), sharding, share) for names, x in pairs]


def _sizes(leaves: Sequence[_Leaf], devices_per_host: int | None) -> _Sizes:
    shardings = [leaf.sharding for leaf in leaves if leaf.sharding is not None]
    widest = max(shardings, key=lambda sharding: sharding.num_devices, default=None)
    devices = 1 if widest is None else widest.num_devices
    hosts = 1
    host_memory = widest is None and is_in_host_memory(ShardedSpec((), np.dtype(bool)))
    if widest is not None and (not hasattr(widest, "mesh") or isinstance(widest.mesh, Mesh)):
        hosts = len({device.process_index for device in widest.device_set})
        one_device = jax.sharding.SingleDeviceSharding(next(iter(widest.addressable_devices)))
        host_memory = is_in_host_memory(ShardedSpec((), np.dtype(bool), one_device))
    if devices_per_host is not None:
        hosts = math.ceil(devices / devices_per_host)

    # Leaves are batched by their shapes and dtypes, which takes no devices.
    specs = tuple(ShardedSpec(leaf.shape, leaf.dtype) for leaf in leaves)
    structure = Structure(tuple(leaf.paths for leaf in leaves), specs)

    def on_device(indices: Sequence[int]) -> int:
        return int(sum(leaves[i].nbytes * leaves[i].share for i in indices))

    return _Sizes(
        total=structure.nbytes,
        device=on_device(range(len(leaves))),
        host=int(sum(leaf.nbytes * min(leaf.share * devices / hosts, 1) for leaf in leaves)),
        batch=max((on_device(batch.indices) for batch in structure.batches), default=0),
        bundle=max((on_device(bundle.indices) for bundle in structure.bundles), default=0),
        hosts=hosts,
        elements_per_byte=structure.schema.elements / max(structure.nbytes, 1),
        host_memory=host_memory,
    )
