"""What a check of a trace found."""

import dataclasses
import html
from collections.abc import Mapping

from jaxrefit.core.tables import Table, Tabular, printable


@dataclasses.dataclass(frozen=True, kw_only=True)
class TraceFinding:
    """One failure or warning. A field that does not apply, or cannot be told, is None.

    Attributes:
        rule: The number of the rule, or None for a file or a line that cannot be read.
        message: What was expected and what was found.
        key: The sample.
        stage: The fetch or replay stage.
        layer: The model's layer, from 1.
        payload_idx: The layer's place on the L axis, from 0.
        token: The position in the sample, from 0.
        rank: The process that wrote the record.
    """

    rule: int | None
    message: str
    key: str | None = None
    stage: str | None = None
    layer: int | None = None
    payload_idx: int | None = None
    token: int | None = None
    rank: int | None = None

    def __str__(self) -> str:
        names = ("rule", "key", "stage", "layer", "payload_idx", "token", "rank")
        values = ((name, getattr(self, name)) for name in names)
        place = ", ".join(f"{name} {value!r}" for name, value in values if value is not None)
        return printable(f"{place}: {self.message}" if place else self.message)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TraceReport(Tabular):
    """The result of ``check_trace``. It prints as ``jaxrefit check-trace`` does.

    Attributes:
        counts: The number of records by ``"event"``, ``"rank"``, ``"stage"`` and ``"action"``.
        fallback_share: The share of the rollouts' rows that are all -1.
        failures: Unreadable lines first, then by rule, then in the order of the samples.
        warnings: What is worth a look, but does not fail the trace.
    """

    counts: Mapping[str, Mapping[str | int, int]]
    fallback_share: float
    failures: tuple[TraceFinding, ...]
    warnings: tuple[TraceFinding, ...]

    @property
    def passed(self) -> bool:
        """Whether there are no failures. Warnings do not count."""
        return not self.failures

    def _table(self) -> Table:
        rows = [
            (printable(f"{field} {value}"), f"{count:,}")
            for field, counts in self.counts.items()
            for value, count in counts.items()
        ]
        return Table([*rows, ("fallback share", f"{self.fallback_share:.2%}")])

    def _verdict(self) -> str:
        lines = [f"warning: {warning}" for warning in self.warnings]
        lines.append("PASS" if self.passed else "FAIL")
        return "\n".join(lines + [f"  {failure}" for failure in self.failures])

    def __str__(self) -> str:
        return f"{super().__str__()}\n{self._verdict()}"

    def _repr_html_(self) -> str:
        return f"{super()._repr_html_()}<pre>{html.escape(self._verdict())}</pre>"
