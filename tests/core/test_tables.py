import dataclasses
import io
from xml.etree import ElementTree

import pytest
import rich.console
import rich.table
from hypothesis import given
from hypothesis import strategies as st
from IPython.core.formatters import DisplayFormatter

from jaxrefit.core.reports import Table, Tabular


@dataclasses.dataclass(frozen=True)
class Report(Tabular):
    rows: list
    header: tuple = ()

    def _table(self):
        return Table(self.rows, self.header)


def parsed(report):
    return ElementTree.fromstring(report._repr_html_())


def cells(report):
    return [["".join(cell.itertext()) for cell in row] for row in parsed(report).iter("tr")]


def test_names_go_left_and_figures_right():
    report = Report([("embed", "1,024"), ("head", "8")], ("layer", "size"))
    assert str(report).splitlines() == ["layer   size", "embed  1,024", "head       8"]
    assert cells(report) == [["layer", "size"], ["embed", "1,024"], ["head", "8"]]
    assert [cell.text for cell in parsed(report).findall("thead/tr/th")] == ["layer", "size"]


def test_wide_and_combining_characters_line_up_as_in_rich():
    rows = [("重み.kernel", "1", ""), ("e\u0301", "22", "宽"), ("plain", "333", "x")]
    table = rich.table.Table(box=None, show_header=False, pad_edge=False)
    for justify in ("left", "right", "right"):
        table.add_column(justify=justify)
    for row in rows:
        table.add_row(*row)
    file = io.StringIO()
    rich.console.Console(file=file, width=80, force_terminal=False).print(table)
    assert str(Report(rows)) == file.getvalue().rstrip()


def test_a_table_may_be_empty():
    assert (str(Report([])), cells(Report([]))) == ("", [])
    assert str(Report([], ("key", "bytes"))) == "key  bytes"


def test_a_long_name_is_never_cropped(monkeypatch):
    monkeypatch.setenv("TERM", "dumb")
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert str(Report([("x" * 20_000, "123")])) == "x" * 20_000 + "  123"


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("<script>alert(1)</script>", None),
        ('</th><img src="x" onerror="y">&amp;', None),
        ("[bold]:smile:[/bold]", None),
        ("a\x1b[2Jb\r\nPASS", r"a\x1b[2Jb\r\nPASS"),
        ("\u202elenrek\ud800", r"\u202elenrek\ud800"),
    ],
)
def test_a_name_stays_text_in_every_place(name, shown):
    report, shown = Report([(name, name)], (name, name)), shown or name
    assert cells(report) == [[shown, shown]] * 2
    assert str(report).splitlines() == [f"{shown}  {shown}"] * 2


@given(st.text(st.characters(exclude_categories=())))
def test_no_name_adds_an_element_or_a_line(name):
    report = Report([(name, "1")])
    assert {node.tag for node in parsed(report).iter()} - {"code"} == {
        "table",
        "tbody",
        "tr",
        "th",
        "td",
    }
    assert str(report).isprintable()


@pytest.mark.parametrize("name", ["$a_b$", r"\(a\)", r"\begin{a}b\end{a}"])
def test_a_name_that_looks_like_tex_is_kept_from_mathjax(name):
    assert [code.text for code in parsed(Report([(name, "1")])).iter("code")] == [name]


def test_ipython_shows_the_table_with_or_without_html():
    report = Report([("embed", "8")])
    shown, _ = DisplayFormatter().format(report)
    assert shown == {"text/plain": "embed  8", "text/html": report._repr_html_()}
