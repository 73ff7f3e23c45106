"""The receiving end of a refit."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxrefit.arrays.shares import PLACEMENT, group_for_weights, processes_of
from jaxrefit.core.errors import InputError, MismatchError, check_count, check_flag
from jaxrefit.core.group import DEFAULT_TIMEOUT, Group
from jaxrefit.core.threads import deferring_interrupts
from jaxrefit.delta.receiver import Receiver, add_class_counts, warm_up
from jaxrefit.infra.lora.scales import check_lora_scales
from jaxrefit.replica.follower import Follower
from jaxrefit.store.backends import StoreLocation
from jaxrefit.store.records import Manifest
from jaxrefit.sync.transform import ServerTransform
from jaxrefit.wire.tiles import Tile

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
        relay: The URL of the publisher's relay, or of a replica of it. New versions and recent
            deltas then come from there, and from the store whenever the relay fails.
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
        if verify_every is not None:
            verify_every = check_count("verify_every", verify_every, 1)
        group = Group("pull", peer_timeout)
        super().__init__(url, storage_options=storage_options, relay=relay, name=name, group=group)
        self._transform = None if transform is None else ServerTransform(transform)
        self._memory = _Memory(verify_every)

    def pull(
        self, weights: Weights, *, version: int | None = None, donate: bool = False
    ) -> Weights:
        """Brings ``weights`` to a version by the cheapest way: nothing, deltas, or an anchor first.

        Where the weights stand is read from their digest, so they may be any version or none.
        Everything is fetched and checked before anything is written.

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
        group = group_for_weights(self._group, weights)
        if group is not self._group:
            self._group = group
            self._memory.forget_leaves()

        def open_replica(target: Manifest) -> _DeviceReplica:
            source = f"version {target.version} in {self._chain.name}"
            may_donate = check_flag("donate", donate)
            return _DeviceReplica(
                weights, target, source, may_donate, self._transform, group, self._memory
            )

        return self._pull(version, open_replica).result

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
            schema, source = self._chain.manifest(version).schema, f"version {version}"
            pulled = self._transform.stored(weights, schema, source)
        warm_up(pulled, processes_of(pulled))

    def close(self) -> None:
        """Ends its use, and leaves the fleet. ``version`` and ``metadata`` stay readable."""
        super().close()
        if self._transform is not None:
            self._transform.close()
        self._memory.forget_leaves()


class _Memory:
    """What a subscriber remembers of its weights from one pull to the next.

    Attributes:
        unverified: How many deltas have been applied since the weights were read in full.
        is_warm: Whether the programs of a delta have been compiled for all the weights.
        lora_scales: The trainer's adapter scales that the weights were found to share.
    """

    def __init__(self, verify_every: int | None) -> None:
        self.verify_every, self.unverified = verify_every, 0
        self.is_warm = False
        self.lora_scales: dict[str, float] = {}
        self._leaves: dict[int, tuple[weakref.ref, np.ndarray]] = {}  # By id: the array, its sums.

    def sums_of(self, leaf: object) -> np.ndarray | None:
        """The digest's sums of an array that the last pull returned, or else None."""
        entry = self._leaves.get(id(leaf))
        return entry[1] if entry is not None and entry[0]() is leaf else None

    def note_leaf(self, leaf: object, sums: np.ndarray) -> None:
        self._leaves[id(leaf)] = weakref.ref(leaf), sums

    def forget_leaves(self) -> None:
        self._leaves = {}


class _DeviceReplica:
    """A ``Replica`` of JAX weights. It adds up what the receivers of all processes find.

    With a transform, the receiver writes to that one's copy, and ``finish`` to the given weights.

    Attributes:
        result: What ``pull`` returns, once ``finish`` has run.
    """

    def __init__(
        self,
        weights: Any,
        target: Manifest,
        source: str,
        donate: bool,
        transform: ServerTransform | None,
        group: Group,
        memory: _Memory,
    ) -> None:
        self._donate, self._transform, self._group, self._memory = donate, transform, group, memory
        self._receiver = Receiver(
            weights if transform is None else transform.stored(weights, target.schema, source),
            target.schema,
            source,
            donate=donate or transform is not None,
            allow_abstract=True,
            known=memory.sums_of,
            processes=group.processes,
        )
        if target.lora_scales != memory.lora_scales:
            check_lora_scales(target.lora_scales, weights)
            memory.lora_scales = target.lora_scales
        same = functools.partial(group.same, PLACEMENT)
        group.run_on_leader("receive", self._receiver.placement, same)
        self.needs = self._receiver.needs
        self.result: Any = None

    def digest(self) -> str | None:
        if self._group.run_on_leader("abstract", self._receiver.is_abstract, any):
            return None
        return self._receiver.digest_of(self._group.total("sums", self._receiver.sums))

    def apply(self, tiles: Sequence[Tile], digest: str, *, anchor: bool) -> None:
        receiver, group, memory = self._receiver, self._group, self._memory
        warm = not (anchor or memory.is_warm)
        counts = group.run_on_leader("ranks", receiver.count_classes(tiles), add_class_counts)
        with receiver.check(tiles, counts, anchor=anchor, warm=warm) as update:
            receiver.require(group.total("sums", update.sums), digest)
            memory.forget_leaves()
            receiver.write(update)
        memory.is_warm |= warm
        memory.unverified = 0 if anchor else memory.unverified + 1

    def recount(self) -> None:
        if not self._receiver.is_abstract:
            self._receiver.recount()

    def finish(self, digest: str) -> None:
        self._memory.forget_leaves()
        self._verify_if_due(digest)
        sums = None if self._transform is None else self._group.total("sums", self._receiver.sums)
        with deferring_interrupts():  # A module takes its new leaves one by one.
            result = self._receiver.result(self._memory.note_leaf)
            if self._transform is not None and sums is not None:
                result = self._transform.serve(result, sums, donate=self._donate)
            self.result = result

    def guard(self) -> contextlib.AbstractContextManager[None]:
        return self._receiver.guard() if self._transform is None else self._guard_result()

    @contextlib.contextmanager
    def _guard_result(self) -> Iterator[None]:
        """With a transform, the given weights are untouched until ``finish`` replaces them all."""
        try:
            yield
        except KeyboardInterrupt as interrupt:
            if self._donate and self.result is not None:
                interrupt.weights = self.result  # type: ignore[attr-defined]
                interrupt.add_note("The weights were donated. Its .weights replace them.")
            raise

    def _verify_if_due(self, digest: str) -> None:
        memory = self._memory
        is_due = memory.verify_every is not None and memory.unverified >= memory.verify_every
        if not self._group.run_on_leader("verify", is_due, any):
            return
        self._receiver.recount()
        found = self.digest()
        if found != digest:
            raise MismatchError(
                f"A full check found the digest {found}, and not {digest}: a device wrote or "
                "kept the weights wrongly. Pull again to load an anchor."
            )
        memory.unverified = 0
