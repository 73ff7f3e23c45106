"""JSON objects that come from files."""

import collections
import json
from pathlib import Path
from typing import Any

from jaxrefit.core.errors import CorruptError


def parse_object(text: str | bytes, *, allow_repeats: bool = False) -> dict[str, Any]:
    """Raises a ``ValueError`` with the reason, to which the caller adds the file's name.

    Bytes may have a byte-order mark, or be UTF-16.
    """
    try:
        content = json.loads(text, object_pairs_hook=None if allow_repeats else _unique)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(content, dict):
        raise ValueError(f"it holds a {type(content).__name__}")
    return content


def read_json(file: Path) -> dict[str, Any]:
    """As in transformers, the last of a repeated key wins."""
    try:
        return parse_object(file.read_bytes(), allow_repeats=True)
    except (OSError, ValueError) as error:
        raise CorruptError(f"{file}: cannot read it as a JSON object: {error}.") from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        ((key, _),) = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"it has the key {key!r:.80} twice")
    return found
