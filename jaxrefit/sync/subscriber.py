"""The receiving end of a refit."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import jax

from jaxrefit.arrays.shares import group_for_weights, held_share, processes_of
from jaxrefit.arrays.weights import flatten
from jaxrefit.core.errors import InputError, check_flag
from jaxrefit.core.group import DEFAULT_TIMEOUT, Group
from jaxrefit.core.threads import deferring_interrupts
from jaxrefit.delta import warming
from jaxrefit.delta.shards import ArrayShards, Returned, tree_to_write
from jaxrefit.infra.lora.scales import ScaleCheck
from jaxrefit.replica.follower import Follower
from jaxrefit.replica.replica import Replica
from jaxrefit.store.backends import StoreLocation
from jaxrefit.store.records import Manifest
from jaxrefit.sync.transform import ServerTransform
from jaxrefit.wire.codecs import SPARSE_CODECS

Weights = TypeVar("Weights")


class Subscriber(Follower):
    """Brings weights to a version that a ``Publisher`` wrote, bit for bit.

    Use it from one thread at a time. If the weights span processes, each of those makes a
    subscriber, and the same calls of ``pull``, ``wait`` and ``ready``. Each reads only what touches
    its own shards, and all reach the same version or fail together.

    Args:
        url: The publisher's store: a path, a URL or an obstore store. It need not exist yet.
        transform: A jittable function from the store's weights, as nested dicts, to this server's.
            The subscriber then keeps its own copy of the store's weights on the server's devices,
            and redoes only the leaves whose inputs changed.
        verify_every: Reads the weights in full, to check them, after this many deltas. Between
            those checks their digest is updated from the changes alone. None never does.
        storage_options: Passed to obstore for an ``s3://``, ``gs://`` or ``az://`` URL.
        peer_timeout: How many seconds one process may lag behind the others within a call.
        relay: The URL of the publisher's relay, or of a replica of it. It announces new
            versions and supplies recent deltas. The store is used whenever it fails.
        name: Reports the version that this server holds, through the relay, for
            ``Publisher.servers``. All processes of one server give the same name.

    >>> import tempfile
    >>> import jax
    >>> import jax.numpy as jnp
    >>> import jaxrefit as jr
    >>> with tempfile.TemporaryDirectory() as url, jr.Subscriber(url) as subscriber:
    ...     _ = jr.Publisher(url).publish({"w": jnp.arange(4.0)}, metadata={"step": 7})
    ...     version = subscriber.wait(timeout=60)
    ...     served = subscriber.pull({"w": jax.ShapeDtypeStruct((4,), jnp.float32)})
    >>> version, subscriber.metadata, served["w"].tolist()
    (0, {'step': 7}, [0.0, 1.0, 2.0, 3.0])
    """

    def __init__(
        self,
        url: StoreLocation,
        *,
        transform: Callable[[Any], Any] | None = None,
        verify_every: int | None = 50,
        storage_options: Mapping[str, Any] | None = None,
        peer_timeout: float = DEFAULT_TIMEOUT,
        relay: str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(
            url,
            verify_every=verify_every,
            storage_options=storage_options,
            relay=relay,
            name=name,
            group=Group("pull", peer_timeout),
            span=jax.profiler.TraceAnnotation,
        )
        self._transform = None if transform is None else ServerTransform(transform)
        self._returned: Returned | None = None
        self._is_warm = False  # Whether a delta has compiled the programs of all the weights.
        self._scale_check = ScaleCheck()

    def pull(
        self, weights: Weights, *, version: int | None = None, donate: bool = False
    ) -> Weights:
        """Brings ``weights`` to a version by the cheapest way: nothing, deltas, or an anchor first.

        Where the weights stand is read from their digest, so they may be any version or none.
        Everything is fetched first. Each delta or anchor is then checked before it is written, one
        after another, so a later one can still fail after an earlier one was written.

        Args:
            weights: A pytree, an ``nnx.State`` or an ``nnx.Module``, on any mesh. Leaves may be
                ``jax.ShapeDtypeStruct``, so a server can start without weights.
            version: The version to reach, which may be an earlier one. None is the newest.
            donate: Whether to reuse the memory of ``weights``, whose arrays must then not be used.

        Returns:
            The same kind of weights, each leaf with its own sharding. A module is updated in
            place. The result may share unchanged arrays with ``weights``.

        Raises:
            RefitError: The weights are as they were, unless it is a ``PartialWriteError``.
            KeyboardInterrupt: A donating pull first finishes the write that it has begun, and the
                exception then has the weights as its ``weights``.
        """
        self._group = group_for_weights(self._group, weights)
        results: list[Weights] = []

        @contextlib.contextmanager
        def open_replica(target: Manifest) -> Iterator[Replica[ArrayShards]]:
            shards = self._shards(weights, target, check_flag("donate", donate))
            replica = Replica(shards, self._group, shards.placement)
            # With a transform, the given weights are untouched until they are all replaced.
            guard = shards.guard() if self._transform is None else _handing_over(results, donate)
            with guard:
                yield replica

        def make_result(replica: Replica[ArrayShards]) -> Weights:
            shards = replica.shards
            self._is_warm = not shards.warms_up
            with deferring_interrupts():  # A module takes its new leaves one by one.
                result, self._returned = shards.result()
                if self._transform is not None:
                    sums = replica.leaf_sums[shards.numbers]
                    result = self._transform.serve(result, sums, donate=bool(donate))
                results.append(result)
            return result

        return self._pull(version, open_replica, make_result)

    def warm_up(self, weights: Weights) -> None:
        """Compiles now what pulling into such weights will need, so that no pull stalls on it.

        The weights may be abstract, and are neither changed nor donated. With ``transform``, the
        store must already have a version, which gives the shapes of the transform's inputs.
        """
        self._check_open()
        pulled: object = weights
        if self._transform is not None:
            version = self.latest()
            if version is None:
                raise InputError(
                    f"Nothing has been published in {self._chain.name}, so the inputs of transform "
                    "are unknown. Call wait() before warm_up()."
                )
            schema = self._chain.manifest(version).schema
            pulled = self._transform.stored(weights, schema, f"version {version}")
        processes = processes_of(pulled)
        share = held_share(tree_to_write(flatten(pulled), processes), processes)
        warming.compile_writing(share, donate=None)
        warming.compile_loops(share, SPARSE_CODECS)

    def close(self) -> None:
        """Ends its use, and leaves the fleet. ``version`` and ``metadata`` stay readable."""
        super().close()
        if self._transform is not None:
            self._transform.close()
        self._returned = None

    def _shards(self, weights: Any, target: Manifest, donate: bool) -> ArrayShards:
        """What the pull writes to: the given weights, or with a transform its own copy."""
        source = f"version {target.version} in {self._chain.name}"
        pulled = weights
        if self._transform is not None:
            pulled = self._transform.stored(weights, target.schema, source)
        # If the pull fails, the next one reads the weights in full.
        returned = self._returned
        self._returned = None
        shards = ArrayShards(
            pulled,
            target.schema,
            source,
            donate=donate or self._transform is not None,
            allow_abstract=True,
            returned=returned,
            processes=self._group.processes,
            warms_up=not self._is_warm,
        )
        self._scale_check.compare(target.lora_scales, weights, target.schema)
        return shards


@contextlib.contextmanager
def _handing_over(results: list[Any], donate: bool) -> Iterator[None]:
    """Gives a late Ctrl-C the result that has replaced donated weights."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        if donate and results:
            interrupt.weights = results[0]  # type: ignore[attr-defined]
            interrupt.add_note("The weights were donated. Its .weights replace them.")
        raise
