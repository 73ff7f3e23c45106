"""A Redis or Valkey server that wakes subscribers for new versions, and holds recent deltas.

The store stays the truth. A copy of a store has the same checksums as its original, and a replica
of the relay may lag, so the relay only says when to ask the store. A version's manifest always
comes from the store, and the parts that come from the relay are checked against it. Nothing here
fails a publish or a pull. docs/format.md lists the keys.
"""

import math
import threading
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from jaxrefit.store.protocol import Buffer
from jaxrefit.store.records import Manifest, Part
from jaxrefit.store.relay_client import Redis, RelayClient, key_of
from jaxrefit.wire.index import Count

_SLOWEST_LINK = 25e6  # In bytes a second. A request gets this much time on top of the timeout.
_LIVE = b"live"
_WITHDRAWN = b"withdrawn"


class Served(msgspec.Struct, frozen=True):
    """What a server reports.

    Attributes:
        checksum: That of the manifest of ``version``.
        lacks: Those of the versions that were announced as the next, but that its store lacks.
    """

    name: str
    version: Count
    checksum: str
    lacks: frozenset[str] = frozenset()


class News(NamedTuple):
    """What the relay says of a version.

    Attributes:
        successors: The checksums of the versions that were announced as the next one.
        is_newest: Whether there are none, and its publisher vouches that it will announce one.
    """

    successors: frozenset[str] = frozenset()
    is_newest: bool = False


class Relay:
    """The relay's keys. Any thread may use it.

    Attributes:
        announced: The last version that this end announced.
    """

    def __init__(self, url: str) -> None:
        self._url = url
        self._client = RelayClient(url)
        self.complain = self._client.complain
        self.heartbeat_seconds = self._client.settings["lease"] / 3
        self.announced: Manifest | None = None
        self._lock = threading.Lock()
        self._parts: deque[tuple[str, int]] = deque()  # This end's keys and sizes, oldest first.
        self._part_bytes = 0
        self._had_lease = False

    def __reduce__(self) -> tuple[type["Relay"], tuple[str]]:
        return Relay, (self._url,)

    def close(self) -> None:
        self._client.close()

    # What a publisher does.

    def room(self, processes: int) -> int:
        """The bytes that each of so many publishing processes may leave here."""
        return int(self._client.settings["max_bytes"]) // processes

    def put_part(self, part: Part, pieces: Sequence[Buffer], room: int) -> None:
        key = key_of("part", part.name)
        evicted = self._reserve(key, part.size, room)

        def put(commands: Redis) -> None:
            if evicted:
                commands.unlink(*evicted)
            commands.set(key, b"".join(pieces), px=self._milliseconds("max_age"))

        self._client.write(put, part.size / _SLOWEST_LINK)

    def announce(self, manifest: Manifest) -> None:
        """Wakes the subscribers that hold the version before a committed one."""
        outdated = {manifest.parent}
        if self.announced is not None:
            outdated.add(self.announced.checksum)
        self.announced = manifest

        def publish(commands: Redis) -> None:
            if manifest.parent is not None:
                key = key_of("next", manifest.parent)
                commands.xadd(key, {"checksum": manifest.checksum})
                commands.pexpire(key, self._milliseconds("max_age"))
            for checksum in filter(None, outdated):
                commands.unlink(key_of("head", checksum))
            self._set_lease(commands, manifest, _LIVE)

        self._client.write(publish)

    def renew_lease(self, manifest: Manifest) -> None:
        if manifest is self.announced:
            self._client.write(lambda commands: self._set_lease(commands, manifest, _LIVE))

    def withdraw(self) -> None:
        """Sends subscribers back to the store, where the next publisher may appear unannounced."""
        last = self.announced
        self.announced = None
        if last is not None:
            self._client.write(lambda commands: self._set_lease(commands, last, _WITHDRAWN))

    def servers(self, run: str) -> list[Served]:
        """What each live server of a run, or of a copy of its store, reports. This does raise."""
        members_key = key_of("servers", run)

        def read(node: Redis) -> dict[bytes, bytes | None]:
            members = list(node.smembers(members_key))
            keys = [key_of("server", member.hex()) for member in members]
            return dict(zip(members, node.mget(keys) if keys else [], strict=True))

        reports = self._client.demand(read, "its servers")
        dead = [member for member, report in reports.items() if report is None]
        if dead:  # One that was only late adds itself again.
            self._client.write(lambda commands: commands.srem(members_key, *dead))
        servers = []
        for report in filter(None, reports.values()):
            try:
                servers.append(msgspec.json.decode(report, type=Served))
            except (msgspec.DecodeError, UnicodeError):
                self.complain("holds a server's report that is damaged")
        return sorted(servers, key=lambda served: served.name)

    # What a subscriber does.

    def news(self, held: Manifest, block: float = 0) -> News:
        """If ``held`` is the newest, this waits up to ``block`` seconds for another version."""
        news = self._look_up(held.checksum)
        if news.is_newest and block > 0:
            stream = {key_of("next", held.checksum): 0}
            milliseconds = math.ceil(1000 * block)
            if self._client.read(lambda node: node.xread(stream, 1, milliseconds), block) != []:
                return self._look_up(held.checksum)
        return news

    def read_part(self, part: Part, start: int, end: int) -> bytes | None:
        """Bytes that the caller must check, or None if the relay does not have them."""
        key = key_of("part", part.name)
        seconds = (end - start) / _SLOWEST_LINK
        return self._client.read(lambda node: node.getrange(key, start, end - 1), seconds) or None

    def report(self, run: str, member: bytes, served: Served | None) -> None:
        """Tells the fleet what one of its members serves, or with None that it has left."""
        members_key = key_of("servers", run)
        key = key_of("server", member.hex())
        lease = self._milliseconds("lease")

        def write(commands: Redis) -> None:
            if served is None:
                commands.unlink(key)
                return
            commands.set(key, msgspec.json.encode(served), px=lease)
            commands.sadd(members_key, member)
            commands.pexpire(members_key, self._milliseconds("max_age") + lease)

        self._client.write(write)

    def _look_up(self, checksum: str) -> News:
        def read(node: Redis) -> list[Redis]:  # A transaction reads both at one instant.
            commands = node.pipeline(transaction=True)
            commands.xrange(key_of("next", checksum), count=64)
            commands.get(key_of("head", checksum))
            return commands.execute()

        answer = self._client.read(read)
        if answer is None:
            return News()
        entries, lease = answer
        if entries:
            self._had_lease = True
            checksums = [fields.get(b"checksum", b"") for _, fields in entries]
            return News(successors=frozenset(x.decode(errors="replace") for x in checksums))
        if lease is None and self._had_lease:
            self.complain("has lost the publisher: it was flushed, or that has stopped")
        self._had_lease = lease == _LIVE
        return News(is_newest=lease == _LIVE)

    def _set_lease(self, commands: Redis, manifest: Manifest, state: bytes) -> None:
        lifetime = self._milliseconds("lease" if state == _LIVE else "max_age")
        commands.set(key_of("head", manifest.checksum), state, px=lifetime)
        self._client.leave_address(commands, self._milliseconds("max_age"))

    def _reserve(self, key: str, size: int, room: int) -> list[str]:
        """Counts a new key against the bound on bytes, and returns the keys that must go for it."""
        with self._lock:
            self._parts.append((key, size))
            self._part_bytes += size
            evicted = []
            while self._part_bytes > room and len(self._parts) > 1:
                old, old_size = self._parts.popleft()
                self._part_bytes -= old_size
                evicted.append(old)
            return evicted

    def _milliseconds(self, setting: str) -> int:
        return math.ceil(1000 * self._client.settings[setting])
