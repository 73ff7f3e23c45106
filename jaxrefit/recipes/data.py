"""Reads prompts and answers from Parquet, JSON or CSV files. Every error names its line or row."""

import csv
import glob
import io
import itertools
import json
import logging
import os
import re
import statistics
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import pydantic

import jaxrefit as jr

from . import parquet
from .hub import read_file

logger = logging.getLogger(__name__)

_MAX_BYTES = 2**30
_CSV_SUFFIXES = (".csv", ".tsv", ".txt")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_PARQUET_SUFFIXES = (".parquet", ".pq")
_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 50
_INVISIBLE = {
    "\xa0": "a no-break space",
    "\u200b": "a zero-width space",
    "\0": "a NUL character",
    "[a-zA-Z][\u0300-\u036f]": "an accent that is stored apart from its letter",
}
_TOTAL = re.compile(r"((grand |sub)?totals?|sum|average):?", re.IGNORECASE)
_MESSAGES_IN_A_CELL = re.compile(r"""\[\s*\{\s*["'](role|content)["']""")

Messages = list[dict[str, Any]]
Record = tuple[str, list[tuple[str, Any]]]  # A row's place, and each column's name and value.


class Row(NamedTuple):
    where: str  # The file and the line or row, for messages.
    prompt: str | Messages
    answer: Any  # Text, or a JSON list or object. It is None if the row has no answer.
    columns: dict[str, Any]
    decimal_comma: bool = False  # Whether the file is of a kind in which "1,5" may mean 1.5.


class _Message(pydantic.BaseModel, strict=True):
    role: str
    content: str


def data_files(pattern: str | Path) -> list[Path]:
    """The file of this name if there is one, or else the files that match it, in order."""
    if os.path.isfile(pattern):  # noqa: PTH113 - Path.is_file raises for a name that is too long.
        return [Path(pattern)]
    matches = sorted(glob.glob(str(pattern)))  # noqa: PTH207 - Path.glob takes no absolute pattern.
    return [Path(match) for match in matches if Path(match).is_file()]


def read_rows(
    pattern: str | Path, prompt_column: str, answer_column: str, needs_answer: bool
) -> list[Row]:
    """Reads every row of a file, or of a set of shards. Columns are found in any letter case."""
    files = data_files(pattern)
    _check_size(pattern, files)
    rows = []
    for file in files:
        rows += _read_file(file, prompt_column, answer_column, needs_answer)
    if not rows:
        raise jr.RefitError(f"{pattern}: expected at least one row with a prompt, found none.")
    _warn_of_invisible_characters(rows)
    return rows


def column_names(columns: dict[str, Any]) -> list[str]:
    """The names that reach each value, with dots for the nested ones."""
    names = []
    for name, value in columns.items():
        if isinstance(value, dict) and value:
            names += [f"{name}.{inner}" for inner in column_names(value)]
        else:
            names.append(name)
    return names


def _check_size(pattern: str | Path, files: list[Path]) -> None:
    size = 0
    for file in files:
        if file.suffix.lower() in _PARQUET_SUFFIXES:
            size += parquet.decoded_size(file, _MAX_BYTES - size)
        else:
            size += file.stat().st_size
        if size > _MAX_BYTES:
            raise jr.RefitError(
                f"{pattern}: expected at most {_MAX_BYTES:,} bytes of data, once decompressed, "
                f"found {size:,} or more. Give fewer shards, or save fewer rows or columns."
            )


def _read_file(file: Path, prompt_column: str, answer_column: str, needs_answer: bool) -> list[Row]:
    needed = {"task.prompt_column": prompt_column}
    if needs_answer:
        needed["task.answer_column"] = answer_column
    suffix = file.suffix.lower()
    delimiter = None
    if suffix in _PARQUET_SUFFIXES:
        records = _parquet_records(file)
    elif suffix in _JSON_SUFFIXES:
        records = _json_records(file, _without_code_fence(_read_text(file)))
    elif suffix in _CSV_SUFFIXES:
        lines = io.StringIO(_without_code_fence(_read_text(file))).readlines()
        first, delimiter = _find_header(file, lines, needed)
        records = _csv_records(file, lines, first, delimiter, needed.values())
    else:
        suffixes = ", ".join(_PARQUET_SUFFIXES + _JSON_SUFFIXES + _CSV_SUFFIXES)
        raise jr.RefitError(
            f"{file}: expected a name that ends in one of {suffixes}. Save the data as Parquet, "
            "JSON Lines or CSV."
        )

    rows = []
    for where, pairs in records:
        for key, column in needed.items():
            if _value(where, pairs, column) is None:
                filled = {name: value for name, value in pairs if value not in (None, "")}
                raise jr.RefitError(
                    f"{where}: expected a value under {column!r}, found only "
                    f"{filled!r:.300}. Fill it in, remove the row, or set {key} to one of "
                    f"{column_names(filled)!r:.500}."
                )
        prompt = _prompt(where, _value(where, pairs, prompt_column))
        answer = _value(where, pairs, answer_column)
        if isinstance(answer, int | float):  # As text, so that all formats give the same answer.
            answer = json.dumps(answer)
        elif isinstance(answer, Decimal):
            answer = f"{answer:f}"
        rows.append(Row(where, prompt, answer, dict(pairs), decimal_comma=delimiter == ";"))
    if rows and delimiter is not None and _TOTAL.fullmatch(_text_of(rows[-1].prompt)):
        raise jr.RefitError(
            f"{rows[-1].where}: expected a prompt, found {rows[-1].prompt!r}, which looks like a "
            "spreadsheet's row of totals. Remove the row, or move it up if it is a prompt."
        )
    return rows


def _warn_of_invisible_characters(rows: list[Row]) -> None:
    """They come from pasting, and change a prompt's tokens. They may be meant, so they stay."""
    texts = [_text_of(row.prompt) for row in rows]
    for pattern, name in _INVISIBLE.items():
        search = re.compile(pattern).search
        places = [row.where for row, text in zip(rows, texts, strict=True) if search(text)]
        if places:
            logger.warning(
                "%s: the prompt has %s, which the model will see (prompts with one: %d).",
                *(places[0], name, len(places)),
            )


def _text_of(prompt: str | Messages) -> str:
    return prompt if isinstance(prompt, str) else "".join(turn["content"] for turn in prompt)


def _read_text(file: Path) -> str:
    content = read_file(file, _MAX_BYTES)
    try:
        return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        raise jr.RefitError(
            f"{file}:{line}: expected UTF-8 text, found the byte {error.object[error.start]:#x}. "
            'Save the file as UTF-8, which spreadsheets call "CSV UTF-8".'
        ) from None


def _without_code_fence(text: str) -> str:
    """Data that was copied from Markdown keeps its fences. Their lines stay, as blank ones."""
    match = re.match(r"(\s*)```\w* *(?=\n)", text)
    if match is None or not text.rstrip().endswith("\n```"):
        return text
    return match[1] + text[match.end() :].rstrip().removesuffix("```")


def _normalized(name: str) -> str:
    return " ".join(name.split()).casefold()


def _value(where: str, pairs: Sequence[tuple[str, Any]], column: str) -> Any:
    """The value in a column, or None if it is absent or blank.

    Dots reach into nested columns, unless a column has the whole name, as in a flattened table.
    """
    values = [value for name, value in pairs if name == column]
    values = values or [value for name, value in pairs if _normalized(name) == _normalized(column)]
    if len(values) > 1:
        raise jr.RefitError(
            f"{where}: expected one column named {column!r}, found {len(values)}. Rename one."
        )
    if not values and "." in column:
        outer, _, inner = column.rpartition(".")
        parent = _value(where, pairs, outer)
        return _value(where, list(parent.items()), inner) if isinstance(parent, dict) else None
    value = values[0] if values else None
    return None if isinstance(value, str) and not value.strip() else value


def _prompt(where: str, value: Any) -> str | Messages:
    if re.search(r"[\ud800-\udfff]", json.dumps(value, ensure_ascii=False, default=repr)):
        raise jr.RefitError(f"{where}: expected whole characters, found half of a surrogate pair.")
    if isinstance(value, str) and not _MESSAGES_IN_A_CELL.match(value):
        return value
    try:
        messages = json.loads(value) if isinstance(value, str) else value
        turns = [_turn(message) for message in messages]
    except (ValueError, TypeError, RecursionError):
        turns = []
    if not turns:
        raise jr.RefitError(
            f"{where}: expected a prompt that is text, or a JSON list of messages such as "
            f'[{{"role": "user", "content": "Hello"}}], found {value!r:.200}.'
        )
    if turns[-1]["role"] == "assistant":
        raise jr.RefitError(
            f"{where}: expected messages that the model is to reply to, found that the last one is "
            "the assistant's. Move it to the answer column."
        )
    return turns


def _turn(message: Any) -> dict[str, Any]:
    """A message as chat templates expect it. They would drop or misprint the role "User"."""
    role = unicodedata.normalize("NFKC", _Message.model_validate(message).role)
    role = role.casefold().strip(" .:")
    # A table gives every message the keys that any has, and templates test whether a key is there.
    turn = {key: value for key, value in message.items() if value is not None}
    if role in ("system", "user", "assistant"):
        turn["role"] = role
    return turn


def _find_header(file: Path, lines: list[str], needed: dict[str, str]) -> tuple[int, str]:
    """The index of the first line that names the needed columns, and the delimiter that it uses."""
    wanted = set(map(_normalized, needed.values()))
    widest: list[str] = []
    for index, line in enumerate(lines[:_MOST_TITLE_LINES]):
        start = line[: csv.field_size_limit()]
        splits = {
            delimiter: next(csv.reader([start], delimiter=delimiter, skipinitialspace=True), [])
            for delimiter in _DELIMITERS
        }
        for delimiter, cells in splits.items():
            if wanted <= set(map(_normalized, cells)):
                is_tsv = len(cells) == 1 and file.suffix.lower() == ".tsv"
                return index, "\t" if is_tsv else delimiter
        cells = [cell for cell in max(splits.values(), key=len) if cell.strip()]
        widest = max(widest, cells, key=len)
    raise jr.RefitError(
        f"{file}: expected a header with the columns {list(needed.values())} in the first "
        f"{_MOST_TITLE_LINES} lines, found {f'{widest!r:.300}' if widest else 'no text'}. "
        f"Add a header, or set {' and '.join(needed)}."
    )


def _csv_records(
    file: Path, lines: list[str], first: int, delimiter: str, needed: Collection[str]
) -> Iterator[Record]:
    (_, header), *rows = _csv_rows(file, lines, first, delimiter)
    names = _without_empty_end(header)
    # Some programs end every row with a delimiter. If only a few rows have one more empty cell,
    # and the last column may be empty, then an unquoted delimiter may have shifted their cells.
    usual_width = max(len(header), statistics.mode([len(cells) for _, cells in rows] or [0]))
    may_end_empty = _normalized(names[-1]) not in map(_normalized, needed)
    for where, cells in rows:
        filled = _without_empty_end(cells)
        if len(filled) > len(names) or (may_end_empty and len(cells) > usual_width):
            raise jr.RefitError(
                f"{where}: expected {len(names)} cells, as in the header, found {len(cells)}. Put "
                f"double quotes around a cell that contains {delimiter!r}, or remove the extra one."
            )
        if filled != names:  # Joining two files repeats the header.
            yield where, list(itertools.zip_longest(names, filled, fillvalue=""))


def _csv_rows(
    file: Path, lines: list[str], first: int, delimiter: str
) -> Iterator[tuple[str, list[str]]]:
    """The place and the cells of each row that is not blank, from the line at index `first` on."""
    reader = csv.reader(lines[first:], delimiter=delimiter, skipinitialspace=True, strict=True)
    start = first + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield f"{file}:{start}", [cell.strip() for cell in cells]
            start = first + reader.line_num + 1
    except csv.Error as error:
        raise jr.RefitError(
            f"{file}:{start}: cannot read this row as CSV ({error}). A quoted cell must end with a "
            "quote, and a quote inside it must be doubled."
        ) from None


def _without_empty_end(cells: list[str]) -> list[str]:
    return cells[: max(index for index, cell in enumerate(cells) if cell) + 1]


def _parquet_records(file: Path) -> Iterator[Record]:
    for number, pairs in enumerate(parquet.read_records(file), 1):
        yield f"{file}: row {number}", pairs


def _json_records(file: Path, text: str) -> Iterator[Record]:
    if text.lstrip().startswith("["):  # One array that holds all the objects.
        items = enumerate(_parse_json(file, text, 1), 1)
        records = [(f"{file}: item {number}", item) for number, item in items]
    else:
        lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        records = [(f"{file}:{number}", _parse_json(file, line, number)) for number, line in lines]
    for where, record in records:
        if not isinstance(record, dict):
            raise jr.RefitError(f"{where}: expected a JSON object, found {record!r:.200}.")
        yield where, list(record.items())


def _parse_json(file: Path, text: str, first_line: int) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_unique_keys, parse_constant=lambda _: None)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        reason = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    except (ValueError, RecursionError) as error:
        line, reason = first_line, str(error)
    raise jr.RefitError(
        f"{file}:{line}: expected one JSON object on each line, or one array of them: {reason}."
    )


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if key in record:
            raise ValueError(f"an object has the key {key!r} twice")
        record[key] = value
    return record
