"""Words each mistake in a config for the person who typed it."""

import difflib
from typing import Any

from .config import config_keys

Key = tuple[str, ...]


def describe(mistake: Any, places: dict[Key, str]) -> str:
    """One of pydantic's errors as a line. `places` says where keys were set; () is the file."""
    key: Key = tuple(map(str, mistake["loc"]))
    where = next(places[key[:n]] for n in range(len(key), -1, -1) if key[:n] in places)
    found = "nothing" if mistake["input"] is None else repr(mistake["input"])
    match mistake["type"]:
        case "extra_forbidden" | "invalid_key":
            problem = _unknown_key(key)
        case "missing":
            problem = "this key is required"
        case "value_error":
            problem = str(mistake["ctx"]["error"])
        case "model_type":
            problem = f"expected a mapping with keys from {_names_under(key)}; found {found}"
        case "too_short" | "string_too_short":
            problem = f"expected a value that is not empty, found {found}"
        case _:
            wanted = mistake["msg"].removeprefix("Input should be ").partition(", unable to")[0]
            if wanted.startswith(("greater", "less")):
                wanted = f"a number {wanted}"
            problem = f"expected {wanted.replace('dictionary', 'mapping')}, found {found}"
    if "\xa0" in "".join(key) or (isinstance(mistake["input"], str) and "\xa0" in mistake["input"]):
        problem += " (this has a no-break space; YAML needs plain spaces)"
    return ": ".join(filter(None, [where, ".".join(key), problem]))


def _unknown_key(key: Key) -> str:
    """Suggests a near key, from the same section if possible: the indentation may be the slip."""
    known, name = list(config_keys()), key[-1].lower()
    if "." in name and (*key[:-1], *name.split(".")) in known:
        return "unknown key. Dots nest only on the command line; in a file, indent the key"
    for candidates in ([k for k in known if k[:-1] == key[:-1]], known):
        for near in difflib.get_close_matches(name, {k[-1] for k in candidates}, n=1, cutoff=0.7):
            meant = " or ".join(".".join(k) for k in candidates if k[-1] == near)
            return f"unknown key. Did you mean {meant}?"
    return f"unknown key; expected one of {_names_under(key[:-1])}"


def _names_under(parent: Key) -> str:
    return ", ".join(key[-1] for key in config_keys() if key[:-1] == parent)
