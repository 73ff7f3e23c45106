"""Reads a run's YAML file, and the `key=value` overrides that follow it on the command line."""

import difflib
import glob
import os
import re
import reprlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_origin

import pydantic
import yaml

import jaxrefit as jr

from . import find_config
from .config import RunConfig, config_keys
from .data import data_files

Key = tuple[str, ...]

_MAX_BYTES = 2**16
_MAX_VALUES = 2000  # Keys and values, where an alias counts as all that it refers to.
_MAX_DEPTH = 16
_MOST_MISTAKES_LISTED = 20
_COMMAND_LINE = "command line"
_LIKE_A_COLLECTION = r"\s*(prompt|pattern): +[{[*]"
_KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text, for the schema to parse by the type of their key.

    YAML 1.1 would guess: to it `1e-6` is text, `010` is 8, and `no` is false.
    """

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag in _KEPT_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def load_config(name: str | Path, overrides: Iterable[str] = ()) -> RunConfig:
    """Reads and validates a file or a shipped config. The error lists every mistake and its place.

    Each override is `key=value`, with dots between the parts of the key.
    """
    file = find_config(name)
    try:
        with file.open("rb") as stream:  # As bytes, so that PyYAML honours a byte-order mark.
            text = stream.read(_MAX_BYTES + 1)
    except OSError as error:
        raise jr.RefitError(f"{file}: cannot read the config: {error.strerror}") from None
    if len(text) > _MAX_BYTES:
        raise jr.RefitError(
            f"{file}: expected a config of at most {_MAX_BYTES:,} bytes, found more. "
            "Check that it is the right file."
        )
    settings, lines = _parse(text, str(file))
    places = {(): str(file)} | {key: f"{file}:{line}" for key, line in lines.items()}
    if isinstance(settings, dict):
        for key, value in _read_overrides(overrides).items():
            places = _overridden(places, key)
            settings = _with(settings, key, value)
    try:
        config = RunConfig.model_validate(settings)
    except pydantic.ValidationError as error:
        mistakes = error.errors()[:_MOST_MISTAKES_LISTED]
        raise jr.RefitError("\n".join(_describe(x, places) for x in mistakes)) from None
    # A bare `checkpoint:` asks for something, but would be read as if it were left out.
    for section in (section for section, keys in settings.items() if keys is None):
        mistake = {"loc": (section,), "type": "model_type", "input": None}
        raise jr.RefitError(_describe(mistake, places))
    return _with_inputs_found(config, places, file.parent)


def _with_inputs_found(config: RunConfig, places: dict[Key, str], beside: Path) -> RunConfig:
    """Looks for each input file in the working directory, and then beside the config."""

    def found(key: Key, path: str) -> str:
        is_data = key[-1] == "file"
        bases = [Path.cwd(), beside.absolute()]
        for base in bases:
            if os.path.isfile(base / path):  # noqa: PTH113 - Path.is_file raises for a long name.
                return str((base / path).resolve())
            pattern = Path(glob.escape(str(base)), path)
            if is_data and data_files(pattern):
                return str(pattern)
        candidates = dict.fromkeys(str(base / path) for base in bases)
        problem = f"expected a file, found none at {' or '.join(candidates)}"
        if is_data and any(map(os.path.isdir, candidates)):
            # Its files may be of several splits, so reading them all could train on the test set.
            example = Path(path, "train-*.parquet")
            problem = f"expected a file, found a directory. Name its shards, as in {example}"
        raise jr.RefitError(f"{_place_of(key, places)}: {'.'.join(key)}: {problem}")

    settings = config.model_dump()
    for section in ("task", "evaluation"):
        if settings[section] is not None and settings[section]["file"] is not None:
            settings[section]["file"] = found((section, "file"), settings[section]["file"])
    source, _, function = config.task.reward.rpartition(":")
    if source.endswith(".py"):
        settings["task"]["reward"] = f"{found(('task', 'reward'), source)}:{function}"
    return RunConfig.model_validate(settings)


def _read_overrides(overrides: Iterable[str]) -> dict[Key, Any]:
    fields, values, taken = config_keys(), dict[Key, Any](), set[Key]()
    for override in overrides:
        dotted, equals, text = override.partition("=")
        key, where = tuple(dotted.split(".")), f"{_COMMAND_LINE}: {dotted}"
        if not (equals and all(key)):
            raise jr.RefitError(
                f"{_COMMAND_LINE}: expected KEY=VALUE with no space around the =, such as "
                f"training.learning_rate=1e-5; found {override!r}"
            )
        if key in taken:
            raise jr.RefitError(f"{where}: already set by an earlier argument. Keep one.")
        is_mapping = any(other[:-1] == key for other in fields) or (
            key in fields and get_origin(fields[key].annotation) is dict
        )
        # Other values stay as typed: YAML would read `{a}+{b}=` or `[qv]_proj` as collections.
        if text == "null" or text.startswith(("'", '"')) or (is_mapping and text.strip()):
            values[key], inner = _parse(text, where)
            taken.update((*key, *rest) for rest in inner)
        else:
            values[key] = text
        taken.update(key[:n] for n in range(1, len(key) + 1))
    return values


def _overridden(places: dict[Key, str], key: Key) -> dict[Key, str]:
    """`places` once the command line has set `key`, and so had a hand in the sections above it."""
    result = {other: at for other, at in places.items() if other[: len(key)] != key}
    for above in (key[:n] for n in range(len(key) + 1)):
        at = result.get(above, _COMMAND_LINE)
        result[above] = at if at.endswith(_COMMAND_LINE) else f"{at} and {_COMMAND_LINE}"
    return result


def _with(settings: Any, key: Key, value: Any, parent: Key = ()) -> dict[str, Any]:
    """A copy with `key` set, or for None, removed. An alias may share the mapping with another."""
    result, here = dict(settings) if isinstance(settings, dict) else {}, (*parent, key[0])
    if value is None and key[0] not in result and (*parent, *key) in config_keys():
        return result
    if len(key) > 1:
        result[key[0]] = _with(result.get(key[0]), key[1:], value, here)
    elif value is None and key[0] in result:
        del result[key[0]]
    else:
        result[key[0]] = value
    return result


def _parse(text: str | bytes, source: str) -> tuple[Any, dict[Key, int]]:
    """Returns the content, and the line of each key."""
    lines: dict[Key, int] = {}
    try:
        _check_size(source, text)
        _find_keys(source, yaml.compose(text, _TextLoader), (), lines)
        return yaml.load(text, _TextLoader), lines
    except yaml.MarkedYAMLError as error:
        raise jr.RefitError(_describe_syntax(source, error)) from None
    except yaml.reader.ReaderError as error:
        raise jr.RefitError(
            f"{source}: expected UTF-8 text, found something else at offset {error.position} "
            f"({error.reason}). Save the file as UTF-8."
        ) from None
    except (ValueError, LookupError, AttributeError) as error:  # From a tag, as in `!!int five`.
        raise jr.RefitError(f"{source}: not valid YAML: {error}") from None


def _check_size(source: str, text: str | bytes) -> None:
    """Counts values as they are parsed. A few hundred bytes of nested aliases can hold billions."""
    count = 0
    sizes: dict[str | None, int] = {}  # The values under each anchor.
    unfinished: list[tuple[str | None, int]] = []  # Each collection's anchor, and the count before.
    for event in yaml.parse(text, _TextLoader):
        where = f"{source}:{event.start_mark.line + 1}" if event.start_mark else source
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in unfinished):
                raise jr.RefitError(f"{where}: an alias refers to a mapping that contains it")
            count += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            unfinished.append((event.anchor, count))
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unfinished.pop()
            sizes[anchor] = count - before
        elif isinstance(event, yaml.ScalarEvent):
            count += 1
        if count > _MAX_VALUES or len(unfinished) > _MAX_DEPTH:
            raise jr.RefitError(
                f"{where}: expected at most {_MAX_VALUES:,} keys and values, nested at most "
                f"{_MAX_DEPTH} deep, found more. An alias counts as all that it refers to."
            )


def _find_keys(source: str, node: yaml.Node | None, parent: Key, lines: dict[Key, int]) -> None:
    """Records the line of each key, and refuses a repeated one: PyYAML would keep the last."""
    if not isinstance(node, yaml.MappingNode):
        return
    for name, value in node.value:
        key, line = (*parent, str(name.value)), name.start_mark.line + 1
        if key in lines:
            raise jr.RefitError(
                f"{source}:{line}: {'.'.join(key)}: already set on line {lines[key]}. Keep one."
            )
        lines[key] = line
        _find_keys(source, value, key, lines)


def _describe_syntax(source: str, error: yaml.MarkedYAMLError) -> str:
    mark, problem = error.problem_mark, ", ".join(filter(None, [error.context, error.problem]))
    # These two look like spaces, and the parser may stumble only on a later line.
    for character, name in (("\t", "tab"), ("\xa0", "no-break space")):
        if mark and mark.buffer and character in mark.buffer[: (mark.pointer or 0) + 1]:
            line = mark.buffer.partition(character)[0].count("\n") + 1
            problem += f". Line {line} has a {name}; YAML needs plain spaces"
    if mark and mark.buffer and re.match(_LIKE_A_COLLECTION, mark.buffer.splitlines()[mark.line]):
        problem += ". If the value is text, put it in quotes"
    return f"{source}{f':{mark.line + 1}' if mark else ''}: not valid YAML: {problem}"


def _describe(mistake: Any, places: dict[Key, str]) -> str:
    """One of pydantic's errors as a line. `places` says where keys were set; () is the file."""
    key: Key = tuple(map(str, mistake["loc"]))
    found = "nothing" if mistake["input"] is None else _shown(mistake["input"])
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
    return ": ".join(filter(None, [_place_of(key, places), ".".join(key), problem]))


def _place_of(key: Key, places: dict[Key, str]) -> str:
    return next(places[key[:n]] for n in range(len(key), -1, -1) if key[:n] in places)


def _shown(value: object) -> str:
    return f"{value!r:.200}" if isinstance(value, str) else reprlib.repr(value)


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
