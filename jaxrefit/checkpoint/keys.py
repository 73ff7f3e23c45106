"""Keys: the printed paths under which leaves are stored. No two paths print alike."""

import json
import re

from jaxrefit.core.errors import InputError
from jaxrefit.core.paths import Path, format_path

ROOT = format_path(())
_PART = re.compile(r'"(?:[^"\\]|\\.)*"|[^."][^.]*')


def key_of(path: Path) -> str:
    """``format_path``, which also quotes the two kinds of name that it would leave ambiguous.

    >>> print(key_of(("a.b", "c")), key_of(('"a', 'b"', "c")))
    "a.b".c "\\"a".b".c
    """
    parts = (
        json.dumps(name) if name.startswith('"') or name == ROOT else format_path((name,))
        for name in path
    )
    return ".".join(parts) or ROOT


def path_of(key: str) -> Path:
    """The inverse of ``key_of``."""
    try:
        if isinstance(key, str) and (parts := _PART.findall(key)) and ".".join(parts) == key:
            names = (json.loads(part) if part.startswith('"') else part for part in parts)
            return () if key == ROOT else tuple(names)
    except ValueError:
        pass
    raise InputError(f"""key: expected a dotted path such as 'a.0."b.c"', found {key!r}.""")
