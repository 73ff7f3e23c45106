"""A server's place in the fleet that ``Publisher.servers`` lists."""

from collections.abc import Mapping
from typing import Any

from jaxrefit.store.backends import Store
from jaxrefit.store.chain import Chain
from jaxrefit.store.records import Manifest
from jaxrefit.store.relay import Relay
from jaxrefit.store.reporting import Reporter


class FleetMember:
    """Reports the version that a server serves, which is not always the last that it pulled.

    Args:
        source: The store's ``url`` and ``storage_options``, a ``relay`` and the server's ``name``.
            With no name, nothing is reported.
    """

    def __init__(self, source: Mapping[str, Any]) -> None:
        self._relay: Relay | None = None
        self._reporter: Reporter | None = None
        if source.get("name") is not None:
            chain = Chain(Store(source["url"], source["storage_options"]))
            if source["relay"] is not None:
                self._relay = Relay(source["relay"])
            self._reporter = Reporter(chain, self._relay, source["name"])

    @property
    def is_named(self) -> bool:
        return self._reporter is not None

    def serve(self, run: str, manifest: Manifest) -> None:
        if self._reporter is not None:
            self._reporter.serve(run, manifest)

    def leave(self) -> None:
        if self._reporter is not None:
            self._reporter.leave()

    def close(self) -> None:
        self.leave()
        if self._relay is not None:
            self._relay.close()
