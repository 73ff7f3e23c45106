"""Reports that print as a table, in a terminal and in a notebook."""

import html
from collections.abc import Sequence
from typing import NamedTuple

import rich.table
from rich.console import Console
from rich.text import Text


class Table(NamedTuple):
    """Cells are plain text, never markup. The first column names the row."""

    rows: Sequence[Sequence[str]]
    header: Sequence[str] = ()


class Tabular:
    """The base of a report, which supplies ``_table``."""

    def _table(self) -> Table:
        raise NotImplementedError

    def __str__(self) -> str:
        rows, header = self._table()
        table = rich.table.Table(box=None, show_header=False, pad_edge=False)
        for column in range(max(map(len, (header, *rows)))):
            table.add_column(justify="right" if column else "left")
        for row in [header, *rows] if header else rows:
            table.add_row(*map(Text, row))
        console = Console(color_system=None, force_jupyter=False, width=10_000)
        with console.capture() as capture:
            console.print(table)
        return capture.get().rstrip()

    def _repr_html_(self) -> str:
        rows, header = self._table()
        lines = [_cells("th", header)] if header else []
        lines += [_cells("th", row[:1]) + _cells("td", row[1:]) for row in rows]
        return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def printable(text: str, *, keep: str = "") -> str:
    """Names come from files, and must not reach a terminal as control codes."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def _cells(tag: str, cells: Sequence[str]) -> str:
    return "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells)
