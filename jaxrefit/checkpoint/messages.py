"""Lists of keys and problems, cut to a length that an error can show."""

import difflib
from collections.abc import Collection, Sequence

_SHOWN = 8


def listed(lines: Sequence[str]) -> str:
    """The first few lines, indented, each after a line break."""
    more = [f"and {len(lines) - _SHOWN} more"] if len(lines) > _SHOWN else []
    return "".join(f"\n  {line}" for line in [*lines[:_SHOWN], *more])


def one_sided(keys: Collection[str], where: str, others: Collection[str] = ()) -> str:
    """Lists keys that only one side has. The first is shown with its nearest among ``others``."""
    lines = [f"{key}: {where}" for key in sorted(keys)]
    if lines and (near := difflib.get_close_matches(min(keys), sorted(others)[:2000], 1)):
        lines[0] += f" (renamed to {near[0]}?)"
    return listed(lines)
