"""What one publish did."""

import dataclasses
from typing import Literal

from rich.console import Console
from rich.table import Table


@dataclasses.dataclass(frozen=True, kw_only=True)
class PublishReport:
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

    def __str__(self) -> str:
        table = Table(box=None, show_header=False, pad_edge=False)
        table.add_column()
        table.add_column(justify="right")
        for row in self._rows():
            table.add_row(*row)
        console = Console(color_system=None, force_jupyter=False, width=100)
        with console.capture() as capture:
            console.print(table)
        return capture.get().rstrip()

    def _repr_html_(self) -> str:
        rows = "".join(f"<tr><th>{name}</th><td>{value}</td></tr>" for name, value in self._rows())
        return f"<table>{rows}</table>"

    def _rows(self) -> list[tuple[str, str]]:
        return [
            ("version", f"{self.version} ({self.kind})"),
            (
                "changed",
                f"{self.changed:,} of {self.total:,} ({self.changed / max(self.total, 1):.3%})",
            ),
            ("wire bytes", f"{self.wire_bytes:,}"),
            ("anchor bytes", f"{self.anchor_bytes:,}"),
            ("dense bytes", f"{self.dense_bytes:,}"),
            ("seconds", f"{self.seconds:.3f}"),
        ]
