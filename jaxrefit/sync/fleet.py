"""What a publisher knows of the servers that follow its store."""

import logging
import time
from collections.abc import Callable

from jaxrefit.core.errors import InputError, StoreError
from jaxrefit.store.backends import is_permanent
from jaxrefit.store.chain import Chain
from jaxrefit.store.records import Manifest
from jaxrefit.store.relay import Relay, Served
from jaxrefit.store.reporting import follows_store

logger = logging.getLogger(__name__)

_REMEMBERED_VERSIONS = 1024  # Of so many, the checksums are kept to compare servers' reports with.
_SECONDS_BETWEEN_LOGS = 60.0


class Fleet:
    """Reads the servers' reports from the relay, and compares them with what was published."""

    def __init__(self, chain: Chain, relay: Relay | None) -> None:
        self._chain = chain
        self._relay = relay
        self._checksums: dict[int, str] = {}
        self._run: str | None = None
        self._is_own: dict[Served, bool] = {}  # For each of the last reports.

    def note_published(self, manifest: Manifest) -> None:
        self._checksums[manifest.version] = manifest.checksum
        self._checksums.pop(manifest.version - _REMEMBERED_VERSIONS, None)
        self._is_own = {}

    def require_relay(self) -> Relay:
        if self._relay is None:
            raise InputError("Servers report through the relay. Pass relay= to the Publisher.")
        return self._relay

    def versions(self) -> dict[str, int]:
        """See ``Publisher.servers``."""
        relay = self.require_relay()
        has_published = bool(self._checksums)
        run = self._run or self._chain.run_id()
        self._run = run if has_published else None  # An empty store has no name yet.
        known = self._is_own
        is_own = {x: known[x] if x in known else self._follows(x) for x in relay.servers(run)}
        self._is_own = is_own
        return {served.name: served.version for served in is_own if is_own[served]}

    def wait(
        self, count: int, version: int | None, deadline: float, check_open: Callable[[], None]
    ) -> dict[str, int] | None:
        """See ``Publisher.wait_for_servers``. ``check_open`` is called before each look."""
        if version is None:
            if not self._checksums:
                raise InputError("There is no version for servers to serve. Call publish() first.")
            version = max(self._checksums)
        pause = 0.002
        next_log = time.monotonic() + _SECONDS_BETWEEN_LOGS
        while True:
            check_open()
            servers = self._versions_unless_down()
            fresh = {name: served for name, served in servers.items() if served >= version}
            if len(fresh) >= count:
                return fresh
            now = time.monotonic()
            if now >= deadline:
                return None
            if now >= next_log:
                next_log = now + _SECONDS_BETWEEN_LOGS
                logger.warning(
                    "Still waiting for %d servers to serve version %d. Those that report are: %s",
                    count,
                    version,
                    servers,
                )
            time.sleep(min(pause, deadline - now))
            pause = min(1.5 * pause, 0.02)

    def _versions_unless_down(self) -> dict[str, int]:
        try:
            return self.versions()
        except StoreError as error:
            if is_permanent(error):
                raise
            problem = f"cannot say which servers are fresh. {error}"
            self.require_relay().complain(problem, fall_back=False)
            return {}

    def _follows(self, served: Served) -> bool:
        def checksum_of(version: int) -> str | None:
            return self._checksums.get(version) or self._chain.manifest_checksum(version)

        oldest = 0 if served.version in self._checksums else self._chain.oldest()
        return follows_store(served, checksum_of, oldest)
