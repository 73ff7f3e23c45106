"""What a publish did, and how long each of its stages took."""

import dataclasses
from typing import Literal

from jaxrefit.core.reports import Table, Tabular

STAGES = ("prepare", "diff", "upload", "commit", "baseline", "finish")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PublishReport(Tabular):
    """The result of ``Publisher.publish``. It prints as a table. The times are this process's.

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
        non_finite: The elements of this version that are NaN or infinite.
        anchor_reason: Why the version has no delta, or None if it has one.
        prepare_seconds: The time spent naming the leaves, and waiting for the other processes.
        diff_seconds: The time spent running ``export``, and comparing with the baseline.
        upload_seconds: The time spent on the rest of the packing, and on writing the parts.
        commit_seconds: The time spent numbering the version, and committing it.
        baseline_seconds: The time spent making the baseline, or moving it.
        finish_seconds: The time spent on a periodic anchor, and on retention.
    """

    version: int
    kind: Literal["delta", "anchor"]
    changed: int
    total: int
    wire_bytes: int
    anchor_bytes: int
    dense_bytes: int
    seconds: float
    non_finite: int = 0
    anchor_reason: str | None = None
    prepare_seconds: float = 0.0
    diff_seconds: float = 0.0
    upload_seconds: float = 0.0
    commit_seconds: float = 0.0
    baseline_seconds: float = 0.0
    finish_seconds: float = 0.0

    def metrics(self) -> dict[str, float]:
        """The report as plain numbers, for a metrics logger.

        ``density`` is the share of the elements that changed. ``anchors`` is 1 if whole weights
        were written, and otherwise 0.
        """
        numbers = dataclasses.asdict(self)
        del numbers["kind"], numbers["anchor_reason"]
        numbers["density"] = self.changed / max(self.total, 1)
        numbers["anchors"] = int(self.anchor_bytes > 0)
        return numbers

    def _table(self) -> Table:
        numbers = self.metrics()
        kind = self.kind if self.anchor_reason is None else f"{self.kind}: {self.anchor_reason}"
        return Table(
            [
                ("version", f"{self.version} ({kind})"),
                ("changed", f"{self.changed:,} of {self.total:,} ({numbers['density']:.3%})"),
                ("NaN or infinite", f"{self.non_finite:,}"),
                ("wire bytes", f"{self.wire_bytes:,}"),
                ("anchor bytes", f"{self.anchor_bytes:,}"),
                ("dense bytes", f"{self.dense_bytes:,}"),
                *((f"{x} seconds", f"{numbers[f'{x}_seconds']:.3f}") for x in STAGES),
                ("seconds", f"{self.seconds:.3f}"),
            ]
        )
