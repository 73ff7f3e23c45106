"""What a publish did."""

import dataclasses
from typing import Literal

from jaxrefit.core.reports import Table, Tabular


@dataclasses.dataclass(frozen=True, kw_only=True)
class PublishReport(Tabular):
    """The result of ``Publisher.publish``. It prints as a table.

    Attributes:
        version: The version that was committed.
        kind: ``"delta"``, or ``"anchor"`` for a version that has no delta.
        changed: The elements whose bits changed. For an anchor, all of them.
        total: The elements of the served weights.
        wire_bytes: What a subscriber at the previous version reads: the delta and its manifest.
            It is 0 for an anchor.
        anchor_bytes: The whole weights that were written as well, or instead. Usually 0.
        dense_bytes: The size of the served weights in memory.
        seconds: How long the call took.
    """

    version: int
    kind: Literal["delta", "anchor"]
    changed: int
    total: int
    wire_bytes: int
    anchor_bytes: int
    dense_bytes: int
    seconds: float

    def _table(self) -> Table:
        share = self.changed / max(self.total, 1)
        return Table(
            [
                ("version", f"{self.version} ({self.kind})"),
                ("changed", f"{self.changed:,} of {self.total:,} ({share:.3%})"),
                ("wire bytes", f"{self.wire_bytes:,}"),
                ("anchor bytes", f"{self.anchor_bytes:,}"),
                ("dense bytes", f"{self.dense_bytes:,}"),
                ("seconds", f"{self.seconds:.3f}"),
            ]
        )
