"""The receiving end of a refit."""

import copy
import logging
import time
import weakref
from collections.abc import Mapping
from numbers import Real
from typing import Any, Self, TypeVar

import numpy as np

from jaxrefit.core.errors import (
    CorruptError,
    InputError,
    MismatchError,
    RefitError,
    StoreError,
    check_count,
)
from jaxrefit.delta.receiver import Receiver
from jaxrefit.delta.spool import Spool
from jaxrefit.delta.tiles import Tile
from jaxrefit.sync.chain import Chain
from jaxrefit.sync.manifest import Manifest
from jaxrefit.sync.routes import Step, find_routes
from jaxrefit.sync.store import Store

logger = logging.getLogger(__name__)

Weights = TypeVar("Weights")

_LONGEST_POLL_SECONDS = 0.25


class Subscriber:
    """Brings weights to a version that a ``Publisher`` wrote, bit for bit.

    Args:
        url: The publisher's store: a path, a URL or an obstore store. It need not exist yet.
        verify_every: Reads the weights in full, to check them, after this many deltas. Between
            those checks their digest is updated from the changes alone. None never does.
        storage_options: Passed to obstore for an ``s3://``, ``gs://`` or ``az://`` URL.
    """

    def __init__(
        self,
        url: Any,
        *,
        verify_every: int | None = 50,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if verify_every is not None:
            verify_every = check_count("verify_every", verify_every, 1)
        self._verify_every = verify_every
        self._chain = Chain(Store(url, storage_options))
        self._manifest: Manifest | None = None
        self._returned: dict[int, tuple[weakref.ref, np.ndarray]] = {}  # id -> array, its sums
        self._unverified = 0
        self._warm = False
        self._closed = False

    @property
    def version(self) -> int | None:
        """The version of the weights that ``pull`` last returned."""
        return None if self._manifest is None else self._manifest.version

    @property
    def metadata(self) -> dict[str, Any] | None:
        """What was published with that version."""
        return None if self._manifest is None else copy.deepcopy(self._manifest.metadata)

    def latest(self) -> int | None:
        """The newest version in the store, or None if there is none yet."""
        self._check_open()
        return self._chain.head()

    def wait(self, timeout: float | None = None) -> int | None:
        """Blocks until the store has a version newer than ``version``, and returns the newest.

        Returns None if ``timeout`` seconds pass first.
        """
        if timeout is not None and not (isinstance(timeout, Real) and timeout >= 0):
            raise InputError(f"timeout: expected None or seconds, at least 0, found {timeout!r}.")
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        pause = 0.002
        while True:
            head = self.latest()
            if head is not None and (self.version is None or head > self.version):
                return head
            if (left := deadline - time.monotonic()) <= 0:
                return None
            time.sleep(min(pause, left))
            pause = min(pause * 1.5, _LONGEST_POLL_SECONDS)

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
        """
        target = self._target(version)
        receiver = Receiver(
            weights,
            target.schema,
            f"version {target.version} in {self._chain.name}",
            donate=donate,
            allow_abstract=True,
            known=self._known_sums,
        )
        with Spool(min(target.schema.nbytes // 64, 2**29)) as spool:
            route = self._fetch(target, receiver.digest, spool)
            self._returned = {}
            with receiver.guard():
                for step, tiles in route:
                    self._take(step, tiles, receiver)
                self._verify(receiver, target)
        self._manifest = target
        for leaf, sums, private in zip(
            receiver.leaves, receiver.sums, receiver.private, strict=True
        ):
            if private:
                self._returned[id(leaf)] = weakref.ref(leaf), sums
        return receiver.result()

    def close(self) -> None:
        """Ends its use. ``version`` and ``metadata`` stay readable."""
        self._closed, self._returned = True, {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Subscriber({self._chain.name!r}, version={self.version})"

    def _check_open(self) -> None:
        if self._closed:
            raise InputError(f"{self!r} is closed. Make a new one.")

    def _target(self, version: int | None) -> Manifest:
        if version is not None:
            version = check_count("version", version, 0)
        if (head := self.latest()) is None:
            raise InputError(
                f"Nothing has been published in {self._chain.name}. "
                "Check the URL, or call wait() before pull()."
            )
        if version is not None and version > head:
            raise InputError(
                f"version: expected at most {head}, the newest in {self._chain.name}, "
                f"found {version}. Call wait() until it is published."
            )
        return self._chain.manifest(head if version is None else version)

    def _known_sums(self, leaf: Any) -> np.ndarray | None:
        entry = self._returned.get(id(leaf))
        return entry[1] if entry is not None and entry[0]() is leaf else None

    def _fetch(
        self, target: Manifest, digest: str | None, spool: Spool
    ) -> list[tuple[Step, list[Tile]]]:
        """The cheapest route whose every object is there and sound."""
        problems: list[RefitError] = []
        fetched: dict[tuple[int, bool], list[Tile] | None] = {}

        def fetch(step: Step) -> list[Tile] | None:
            key = step.manifest.version, step.is_anchor
            if key not in fetched:
                try:
                    fetched[key] = self._chain.read_tiles(step.parts, target.schema, spool)
                except (CorruptError, StoreError) as error:
                    problems.append(error)
                    fetched[key] = None
            return fetched[key]

        for steps in find_routes(self._chain, target, digest, problems):
            route = []
            for step in reversed(steps):  # The anchor last, as it is the most to fetch in vain.
                if (tiles := fetch(step)) is None:
                    break
                route.append((step, tiles))
            else:
                for problem in problems:
                    logger.warning("Reached version %d despite this: %s", target.version, problem)
                return route[::-1]
        raise type(problems[0])(
            f"There is no way to version {target.version}, so the weights are unchanged. "
            f"{problems[0]}"
        ) from problems[0]

    def _take(self, step: Step, tiles: list[Tile], receiver: Receiver) -> None:
        if step.is_anchor:
            logger.info("Loading the whole weights of version %d.", step.manifest.version)
            receiver.apply(tiles, step.manifest.digest, anchor=True)
            self._unverified = 0
        else:
            receiver.apply(tiles, step.manifest.digest, warm=not self._warm)
            self._warm, self._unverified = True, self._unverified + 1

    def _verify(self, receiver: Receiver, target: Manifest) -> None:
        if self._verify_every is None or self._unverified < self._verify_every:
            return
        receiver.recount()
        if receiver.digest != target.digest:
            raise MismatchError(
                f"Read in full, the weights of version {target.version} have the digest "
                f"{receiver.digest} and not {target.digest}: a device wrote or kept them wrongly. "
                "Pull again to load an anchor."
            )
        self._unverified = 0
