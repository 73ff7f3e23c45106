"""Reports that print as a table, in a terminal and in a notebook."""

import html
from collections.abc import Sequence
from typing import NamedTuple

from rich.cells import cell_len


class Table(NamedTuple):
    """Cells are plain text, never markup. The first column names the row. All rows are as long."""

    rows: Sequence[Sequence[str]]
    header: Sequence[str] = ()


class Tabular:
    """The base of a report, which supplies ``_table``."""

    def _table(self) -> Table:
        raise NotImplementedError

    def __str__(self) -> str:
        # Not rich.table, which crops cells on a dumb terminal and takes seconds on a large model.
        rows, header = self._table()
        lines = [list(map(printable, row)) for row in ([header, *rows] if header else rows)]
        widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
        return "\n".join(_text_row(line, widths) for line in lines).rstrip()

    def _repr_html_(self) -> str:
        rows, header = self._table()
        head = f"<thead>{_html_row(header, 'th')}</thead>" if header else ""
        return (
            f"<table>{head}<tbody>{''.join(_html_row(row, 'td') for row in rows)}</tbody></table>"
        )

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        # IPython prefers a dataclass's own __repr__ to a _repr_pretty_ that it inherits.
        return {"text/plain": str(self), "text/html": self._repr_html_()}


def printable(text: str, *, keep: str = "") -> str:
    """Names come from files, and must not reach a terminal as control codes."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def _text_row(row: Sequence[str], widths: Sequence[int]) -> str:
    gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
    figures = [gap + cell for gap, cell in zip(gaps[1:], row[1:], strict=True)]
    return "  ".join([row[0] + gaps[0], *figures])


def _html_row(row: Sequence[str], tag: str) -> str:
    name, *figures = map(_html_text, row)
    cells = "".join(f"<{tag}>{figure}</{tag}>" for figure in figures)
    return f'<tr><th style="text-align: left">{name}</th>{cells}</tr>'


def _html_text(cell: str) -> str:
    text = html.escape(printable(cell))
    # Jupyter typesets what follows a dollar or a backslash as TeX, except in a code element.
    return f"<code>{text}</code>" if "$" in text or "\\" in text else text
