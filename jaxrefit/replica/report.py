"""What a pull did, and how long each of its stages took."""

import dataclasses

from jaxrefit.core.reports import Table, Tabular


@dataclasses.dataclass(frozen=True, kw_only=True)
class PullReport(Tabular):
    """What one ``pull`` did, in one process. It prints as a table.

    Attributes:
        version: The version that was reached.
        anchor: The version whose whole weights were loaded on the way, if any were.
        deltas: How many deltas were applied.
        store_bytes: The bytes of parts that came from the store, a prefetch's included.
        relay_bytes: Those that came from the relay.
        plan_seconds: The time spent finding the version, the weights' digest and a way between.
        download_seconds: The time spent waiting for parts. A finished prefetch costs none.
        apply_seconds: The time spent decoding, checking and writing.
        finish_seconds: The time spent after that, on ``verify_every`` and ``transform``.
        seconds: How long the call took.
    """

    version: int
    anchor: int | None
    deltas: int
    store_bytes: int
    relay_bytes: int
    plan_seconds: float
    download_seconds: float
    apply_seconds: float
    finish_seconds: float
    seconds: float

    def metrics(self) -> dict[str, float]:
        """The report as plain numbers, for a metrics logger. ``anchors`` is 0 or 1."""
        numbers = dataclasses.asdict(self)
        return numbers | {"anchors": int(numbers.pop("anchor") is not None)}

    def _table(self) -> Table:
        start = "" if self.anchor is None else f"anchor {self.anchor}, then "
        stages = ("plan", "download", "apply", "finish")
        return Table(
            [
                ("version", str(self.version)),
                ("route", f"{start}{self.deltas} delta{'' if self.deltas == 1 else 's'}"),
                ("store bytes", f"{self.store_bytes:,}"),
                ("relay bytes", f"{self.relay_bytes:,}"),
                *((f"{x} seconds", f"{getattr(self, f'{x}_seconds'):.3f}") for x in stages),
                ("seconds", f"{self.seconds:.3f}"),
            ]
        )
