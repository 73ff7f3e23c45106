"""What a store holds and what is wrong with it, for the commands that read all of it."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxrefit.core.errors import CorruptError, InputError, check_count
from jaxrefit.core.threads import in_parallel
from jaxrefit.store.backends import Store, StoreLocation
from jaxrefit.store.chain import Chain
from jaxrefit.store.parts import Download
from jaxrefit.store.records import HINT_KEY, HeadHint, Manifest, numbered_key, total_size
from jaxrefit.store.relay import Relay
from jaxrefit.store.reporting import follows_store
from jaxrefit.wire import container

_IN_MEMORY_BYTES = 2**28


class Problem(NamedTuple):
    """Damage to the versions from ``first`` to ``last``."""

    first: int
    last: int
    message: str

    def __str__(self) -> str:
        if self.first == self.last:
            return f"version {self.first}: {self.message}"
        return f"versions {self.first} to {self.last}: {self.message}"


class History:
    """The versions that a store should hold. Unlike a subscriber, it reads on past damage."""

    def __init__(self, url: StoreLocation, storage_options: Mapping[str, Any] | None) -> None:
        self.chain = Chain(Store(url, storage_options))
        self.name = self.chain.name

    def manifest(self, version: int | None) -> Manifest:
        """That of a version which a user asked for. None is the newest."""
        head = self.chain.head()
        if head is None:
            raise self._empty()
        if version is not None:
            oldest, _ = self.chain.expected_versions()
            if not oldest <= check_count("version", version, 0) <= head:
                raise InputError(
                    f"version: expected {oldest} to {head}, which {self.name} holds, "
                    f"found {version}."
                )
        return self.chain.manifest(head if version is None else version)

    def manifests(self, problems: list[Problem]) -> Iterator[Manifest]:
        """The sound manifests that retention has left, in order. The others become problems."""
        expected, newest = self.chain.expected_versions()  # The listing must not lag behind this.
        versions = self.chain.numbers("versions", expected)
        if not versions and newest < 0:
            raise self._empty()

        def read(version: int) -> Manifest | Problem:
            try:
                return self.chain.manifest(version)
            except CorruptError as error:
                return Problem(version, version, str(error))

        found = in_parallel(((0, functools.partial(read, version)) for version in versions), 0)
        for version, manifest in zip(versions, found, strict=True):
            if version > expected:
                problems.append(Problem(expected, version - 1, "The manifest is missing."))
            expected = version + 1
            if isinstance(manifest, Problem):
                problems.append(manifest)
            else:
                yield manifest
        if newest >= expected:
            problems.append(Problem(expected, newest, "The manifest is missing."))

    def download(self, manifest: Manifest) -> Download:
        return Download(self.chain.store, manifest.schema, _IN_MEMORY_BYTES)

    def side_problems(self) -> list[Problem]:
        """Damage to the hint and to the epochs, which is counted against the newest version."""
        store, newest = self.chain.store, max(self.chain.next_version() - 1, 0)
        epochs, messages = set(self.chain.numbers("epochs")), []
        with contextlib.suppress(CorruptError):
            epochs.add(self.chain.manifest(newest).epoch)
        for epoch in sorted(epochs | {max(epoch - 1, 0) for epoch in epochs}):
            key = numbered_key("epochs", epoch)
            try:
                file = store.read(key)
                if file is None:
                    raise CorruptError(f"{store.describe(key)} is missing.")
                container.read("epoch", file, store.describe(key))
            except CorruptError as error:
                messages.append(str(error))
        try:
            file = store.read(HINT_KEY)
            if file is not None:
                HeadHint.from_bytes(bytes(file), store.describe(HINT_KEY))
        except CorruptError as error:
            messages.append(str(error))
        return [Problem(newest, newest, message) for message in messages]

    def lasting(self, problems: Sequence[Problem]) -> tuple[Problem, ...]:
        """The problems, less those of versions that retention removed while they were read."""
        oldest, _ = self.chain.expected_versions()
        return tuple(x._replace(first=max(x.first, oldest)) for x in problems if x.last >= oldest)

    def _empty(self) -> InputError:
        return InputError(
            f"{self.name}: expected a store with versions, found none. Check the URL. A "
            "checkpoint can be read only where JAX is installed."
        )


@dataclass(frozen=True)
class ServerRow:
    """``lag`` counts versions. It is None for a server that does not follow this store."""

    name: str
    version: int
    lag: int | None


def server_rows(history: History, relay_url: str) -> list[ServerRow]:
    chain = history.chain
    with contextlib.closing(Relay(relay_url)) as relay:
        servers = relay.servers(chain.run_id())
    head, oldest = chain.head(), chain.oldest()  # Read last, so that no server is ahead of it.
    checksum_of = functools.cache(chain.manifest_checksum)
    rows = []
    for served in servers:
        lag = None
        if head is not None and follows_store(served, checksum_of, oldest):
            lag = head - served.version
        rows.append(ServerRow(served.name, served.version, lag))
    return rows


@dataclass(frozen=True, kw_only=True)
class VersionRow:
    """As in a ``PublishReport``, but the bytes are those of the parts alone."""

    version: int
    epoch: int
    kind: str
    changed: int
    total: int
    delta_bytes: int
    anchor_bytes: int
    dense_bytes: int
    digest: str
    metadata: dict[str, Any]
    non_finite: int | None


def version_rows(history: History, problems: list[Problem]) -> list[VersionRow]:
    rows = []
    for manifest in history.manifests(problems):
        is_delta, whole = manifest.base is not None, None
        try:
            whole = history.chain.whole_parts(manifest)
        except CorruptError as error:
            problems.append(Problem(manifest.version, manifest.version, str(error)))
        rows.append(
            VersionRow(
                version=manifest.version,
                epoch=manifest.epoch,
                kind="delta" if is_delta else "anchor",
                changed=manifest.changed,
                total=manifest.schema.elements,
                delta_bytes=total_size(manifest.parts) if is_delta else 0,
                anchor_bytes=total_size(whole or ()),
                dense_bytes=manifest.schema.nbytes,
                digest=manifest.digest,
                metadata=manifest.metadata,
                non_finite=manifest.non_finite,
            )
        )
    return rows
