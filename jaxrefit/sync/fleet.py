"""What a publisher knows of the servers that follow its store."""

import math
import time
from collections.abc import Callable

from jaxrefit.core.errors import InputError, StoreError
from jaxrefit.store.chain import Chain
from jaxrefit.store.records import Manifest
from jaxrefit.store.relay import Relay, Served

_REMEMBERED_VERSIONS = 1024  # Of so many, the checksums are kept to compare servers' reports with.


class Fleet:
    """Reads the servers' reports from the relay, and compares them with what was published."""

    def __init__(self, chain: Chain, relay: Relay | None) -> None:
        self._chain = chain
        self._relay = relay
        self._checksums: dict[int, str] = {}
        self._run: str | None = None

    def note_published(self, manifest: Manifest) -> None:
        self._checksums[manifest.version] = manifest.checksum
        self._checksums.pop(manifest.version - _REMEMBERED_VERSIONS, None)

    def require_relay(self) -> Relay:
        if self._relay is None:
            raise InputError("Servers report through the relay. Pass relay= to the Publisher.")
        return self._relay

    def versions(self) -> dict[str, int]:
        """See ``Publisher.servers``."""
        return {name: served.version for name, served in self._reports().items()}

    def wait(
        self, count: int, version: int | None, deadline: float, check_open: Callable[[], None]
    ) -> dict[str, int] | None:
        """See ``Publisher.wait_for_servers``. ``check_open`` is called before each look."""
        if version is None:
            if not self._checksums:
                raise InputError("There is no version for servers to serve. Call publish() first.")
            version = max(self._checksums)
        pause = 0.002
        while True:
            check_open()
            fresh = self._fresh(version)
            if len(fresh) >= count:
                return fresh
            left = deadline - time.monotonic()
            if left <= 0:
                return None
            time.sleep(min(pause, left))
            pause = min(1.5 * pause, 0.02)

    def _fresh(self, version: int) -> dict[str, int]:
        try:
            reports = self._reports()
        except StoreError as error:
            problem = f"cannot say which servers are fresh. {error}"
            self.require_relay().complain(problem, fall_back=False)
            return {}
        fresh = {}
        for name, served in reports.items():
            if served.version >= version and not self._is_foreign(served):
                fresh[name] = served.version
        return fresh

    def _reports(self) -> dict[str, Served]:
        relay = self.require_relay()
        has_published = bool(self._checksums)
        run = self._run or self._chain.run_id()
        self._run = run if has_published else None  # An empty store has no name yet.
        return relay.servers(run)

    def _is_foreign(self, served: Served) -> bool:
        """Whether a server's number stands for other weights, as after the store was restored."""
        checksums = self._checksums.copy()  # An upload may be adding to them.
        if served.version in checksums:
            return checksums[served.version] != served.checksum
        return served.version > max(checksums, default=math.inf)
