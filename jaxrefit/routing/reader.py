"""Reads a trace's files into records whose fields the rules can rely on."""

import codecs
import json
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxrefit.core.errors import CorruptError
from jaxrefit.routing import journal
from jaxrefit.routing.report import TraceFinding
from jaxrefit.routing.summaries import read_marks

Record = dict[str, Any]

_BAD_LINES_SHOWN = 10


class _Kind(NamedTuple):
    description: str
    accepts: Callable[[Any], bool]


class _Nullable(NamedTuple):
    """A field that may be null or left out."""

    schema: Any


class _Each(NamedTuple):
    """A list, or an object with any keys, of values alike."""

    container: type
    schema: Any


def _integer(minimum: int) -> _Kind:
    return _Kind(f"an integer from {minimum}", lambda x: type(x) is int and minimum <= x < 2**63)


def _matching(description: str, pattern: str) -> _Kind:
    return _Kind(description, lambda x: isinstance(x, str) and bool(re.fullmatch(pattern, x)))


def _counts(length: int) -> _Kind:
    def accepts(x: Any) -> bool:
        return isinstance(x, list) and len(x) == length and all(map(_COUNT.accepts, x))

    return _Kind(f"{length} integers", accepts)


_COUNT, _POSITIVE = _integer(0), _integer(1)
_TEXT = _Kind("a string", lambda x: isinstance(x, str))
_HASH, _DIGEST = (_matching(f"{n} hex digits", f"[0-9a-f]{{{n}}}") for n in (64, 16))
_COMMON = {
    "event": _TEXT,
    "time": _Kind(
        "a number", lambda x: _COUNT.accepts(x) or (type(x) is float and math.isfinite(x))
    ),
    "rank": _COUNT,
    "world_size": _POSITIVE,
    "stage": _Nullable(_TEXT),
    "action": _Nullable(_TEXT),
}
_SAMPLE = {
    "key": _TEXT,
    "valid_length": _COUNT,
    "routed_experts": {"valid_sha256": _HASH, "valid_shape": _counts(3)},
    "input_ids": _Nullable({"valid_sha256": _HASH}),
    "layer_digests": _Each(list, _DIGEST),
    "layer_marks": _Each(list, _TEXT),
    "fallback_rows": _COUNT,
    "zero_rows": _COUNT,
    "first_zero_row": _Nullable(_counts(2)),
    "first_bad_row": _Nullable(_counts(2)),
    "inner_dummy_tokens": _COUNT,
    "first_inner_dummy": _Nullable(_COUNT),
    "max_expert": _integer(-(2**63)),
}
_ENTRY = {"rows": _COUNT, "digest": _DIGEST, "spans": _Each(list, _counts(2)), "marks": _TEXT}
_LAYER = {"stage": _TEXT, "layer_number": _POSITIVE}
SCHEMAS: dict[str, dict[str, Any]] = {
    journal.ROLLOUT: _SAMPLE,
    journal.FETCH: _SAMPLE | {"stage": _TEXT},
    journal.CONTEXT_PARALLEL: {
        "stage": _TEXT,
        "cp_rank": _COUNT,
        "cp_size": _POSITIVE,
        "cp_token_identity_verified_count": _Nullable(_COUNT),
    },
    journal.ASSIGNMENT: {
        **_LAYER,
        "payload_idx": _COUNT,
        "tensor": {"sha256": _HASH},
        "samples": _Nullable(_Each(dict, _ENTRY)),
    },
    journal.ACTION: {"stage": _TEXT, "action": _TEXT},
    journal.VERIFY: {
        **_LAYER,
        "expected": {"sha256": _HASH},
        "matches_expected": _Kind("true or false", lambda x: isinstance(x, bool)),
        "mismatch": _Nullable(
            {"key": _Nullable(_TEXT), "token": _Nullable(_COUNT), "message": _TEXT}
        ),
    },
}


def read_trace(directory: Path) -> tuple[list[Record], list[TraceFinding]]:
    """The records of every ``*.jsonl`` in order of time, and the lines that cannot be read."""
    records: list[Record] = []
    problems: list[str] = []
    # As in a shell, `*` leaves out hidden files, such as the `._` twins in a copy made on a Mac.
    for path in sorted(directory.glob("[!.]*.jsonl")):
        bad = []
        try:
            for number, line in _lines(path):
                try:
                    records.append(_parse(line))
                except CorruptError as error:
                    bad.append(f"{path.name}, line {number}: {error}")
        except OSError as error:
            bad.append(f"{path.name}: cannot be read: {error.strerror}.")
        if len(bad) > _BAD_LINES_SHOWN:
            more = len(bad) - _BAD_LINES_SHOWN
            bad[_BAD_LINES_SHOWN - 1 : -1] = [f"{path.name}: {more:,} more lines are malformed."]
        problems.extend(bad)
    records.sort(key=lambda record: record["time"])
    return records, [TraceFinding(rule=None, message=problem) for problem in problems]


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    with path.open("rb") as raw:
        wide = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    with path.open(encoding="utf-16" if wide else "utf-8-sig", errors="replace") as file:
        yield from ((number, line) for number, line in enumerate(file, 1) if line.strip())


def _parse(line: str) -> Record:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        if not line.endswith("\n") and line.startswith(("{", "\0")):
            raise CorruptError(
                "the last line is cut off, as when its process crashed or is still writing. "
                "Records that should have followed it are missing too."
            ) from None
        reason = "too large"
        if isinstance(error, json.JSONDecodeError):
            reason = f"{error.msg}, column {error.pos + 1}"
        raise CorruptError(f"malformed: expected one JSON object a line ({reason}).") from None
    _check("the line", record, {})
    if record.get("version") != journal.VERSION:
        raise CorruptError(
            f"expected a trace of version {journal.VERSION}, found "
            + (
                f"version {_brief(record['version'])}. Check it with the release that wrote it."
                if "version" in record
                else "a record with no version, which jaxrefit did not write."
            )
        )
    for schema in (_COMMON, SCHEMAS.get(str(record.get("event")), {})):
        for field, kind in schema.items():
            _check(field, record.get(field), kind)
    _check_sizes(record)
    return record


def _check(name: str, value: Any, schema: Any) -> None:
    if isinstance(schema, _Nullable):
        if value is not None:
            _check(name, value, schema.schema)
    elif isinstance(schema, _Kind):
        _expect(name, schema.description, value, schema.accepts(value))
    elif isinstance(schema, _Each):
        description = "a list" if schema.container is list else "an object"
        _expect(name, description, value, isinstance(value, schema.container))
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _check(f"{name}[{key!r}]", item, schema.schema)
    else:
        _expect(name, "an object", value, isinstance(value, dict))
        for field, kind in schema.items():
            _check(f"{name}.{field}", value.get(field), kind)


def _check_sizes(record: Record) -> None:
    """Sizes must agree with the marks, which also bounds what the rules allocate."""
    if record["event"] in (journal.ROLLOUT, journal.FETCH):
        length, layers = record["valid_length"], len(record["layer_digests"])
        shape = record["routed_experts"]["valid_shape"]
        fits = shape[:2] == [length, layers] and min(shape[1:]) > 0
        _expect("routed_experts.valid_shape", f"[{length}, {layers}, K]", shape, fits)
        marks = record["layer_marks"]
        fits = [_mark_count(text) for text in marks] == [length] * layers
        _expect("layer_marks", f"{layers} layers of {length} marks", marks, fits)
    elif record["event"] == journal.ASSIGNMENT:
        for key, entry in (record.get("samples") or {}).items():
            sizes = [stop - start for start, stop in entry["spans"]]
            fits = entry["rows"] == sum(sizes) == _mark_count(entry["marks"])
            fits = fits and min(sizes, default=0) > 0
            _expect(f"samples[{key!r}]", "a position and a mark for each row", entry, fits)


def _mark_count(text: str) -> int | None:
    try:
        return len(read_marks(text))
    except ValueError:
        return None


def _expect(name: str, description: str, value: Any, holds: bool) -> None:
    if not holds:
        raise CorruptError(f"malformed: {name}: expected {description}, found {_brief(value)}.")


def _brief(value: Any) -> str:
    text = "nothing" if value is None else json.dumps(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
