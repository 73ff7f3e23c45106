"""How a server tells the fleet what it serves, and how a reader knows its own store's servers."""

import threading
from collections.abc import Callable

import msgspec
import xxhash

from jaxrefit.core.errors import InputError, shown
from jaxrefit.core.heartbeat import Heartbeat
from jaxrefit.store.chain import Chain
from jaxrefit.store.records import Manifest
from jaxrefit.store.relay import Relay, Served


class Reporter:
    """Keeps the relay told of the version that a named server serves."""

    def __init__(self, chain: Chain, relay: Relay | None, name: str) -> None:
        if not (isinstance(name, str) and 0 < len(name) <= 200 and name.isprintable()):
            raise InputError(f"name: expected 1 to 200 printable characters, found {shown(name)}.")
        if relay is None:
            raise InputError("name: a server reports through the relay, so pass relay= as well.")
        self._chain = chain
        self._relay = relay
        self._name = name
        self._lock = threading.RLock()  # A heartbeat must not overwrite a newer report.
        self._serving: tuple[str, Manifest] | None = None  # The run, and its version.
        self._lacks: frozenset[str] = frozenset()
        self._checked: frozenset[str] = frozenset()  # The successors that `_lacks` was found from.
        self._heartbeats: list[Heartbeat] = []

    def __reduce__(self) -> tuple[type["Reporter"], tuple[Chain, Relay, str]]:
        return Reporter, (self._chain, self._relay, self._name)

    def serve(self, run: str, manifest: Manifest) -> None:
        with self._lock:
            self._serving = run, manifest
            self._send()
        if not self._heartbeats:  # They are apart, so that a stalled store delays no report.
            for method in (self._send, self._look_for_a_fork):
                self._heartbeats.append(Heartbeat(method, self._relay.heartbeat_seconds))

    def leave(self) -> None:
        """Takes the server out of the fleet, until the next ``serve``."""
        while self._heartbeats:
            self._heartbeats.pop().stop()
        with self._lock:
            if self._serving is not None:
                run, _ = self._serving
                self._relay.report(run, self._member(run), None)
            self._serving = None

    def _send(self) -> None:
        with self._lock:
            if self._serving is not None:
                run, manifest = self._serving
                served = Served(self._name, manifest.version, manifest.checksum, self._lacks)
                self._relay.report(run, self._member(run), served)

    def _member(self, run: str) -> bytes:
        """The servers of a store and of its copy may have the same names."""
        return xxhash.xxh3_128_digest(
            msgspec.msgpack.encode([run, self._name, ascii(self._chain.name)])
        )

    def _look_for_a_fork(self) -> None:
        """Notes the next versions that this store lacks. Their publishers write to another one."""
        serving = self._serving
        if serving is None:
            return
        _, manifest = serving
        successors = self._relay.news(manifest).successors
        if successors and (self._lacks or successors != self._checked):
            stored = self._chain.manifest_checksum(manifest.version + 1)
            self._lacks = successors - {stored}
            self._checked = successors
            self._send()


def follows_store(served: Served, checksum_of: Callable[[int], str | None], oldest: int) -> bool:
    """Whether a server follows a store, and not a copy of it or what it held before a restore.

    ``checksum_of`` gives that of a version's manifest. Those before ``oldest`` are gone.
    """
    if served.lacks and checksum_of(served.version + 1) in served.lacks:
        return False
    checksum = checksum_of(served.version)
    return served.version < oldest if checksum is None else checksum == served.checksum
