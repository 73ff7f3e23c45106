"""Reads a run's YAML file, and the `key=value` overrides that follow it on the command line."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_origin

import pydantic
import yaml

import jaxrefit as jr

from .config import RunConfig, config_keys
from .config_errors import Key, describe
from .shipped import find_config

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
        text = file.read_bytes()  # As bytes, so that PyYAML honours a byte-order mark.
    except OSError as error:
        raise jr.RefitError(f"{file}: cannot read the config: {error.strerror}") from None
    settings, lines = _parse(text, str(file))
    places = {(): str(file)} | {key: f"{file}:{line}" for key, line in lines.items()}
    if isinstance(settings, dict):
        for key, value in _read_overrides(overrides).items():
            places = _overridden(places, key)
            settings = _with(settings, key, value)
    try:
        config = RunConfig.model_validate(settings)
    except pydantic.ValidationError as error:
        raise jr.RefitError("\n".join(describe(x, places) for x in error.errors())) from None
    # A bare `checkpoint:` asks for something, but would be read as if it were left out.
    for section in (section for section, keys in settings.items() if keys is None):
        mistake = {"loc": (section,), "type": "model_type", "input": None}
        raise jr.RefitError(describe(mistake, places))
    return config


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
        _find_keys(source, yaml.compose(text, _TextLoader), (), lines)
        return yaml.load(text, _TextLoader), lines
    except RecursionError:
        raise jr.RefitError(f"{source}: an alias refers to a mapping that contains it") from None
    except yaml.MarkedYAMLError as error:
        raise jr.RefitError(_describe_syntax(source, error)) from None
    except yaml.reader.ReaderError as error:
        raise jr.RefitError(
            f"{source}: expected UTF-8 text, found something else at offset {error.position} "
            f"({error.reason}). Save the file as UTF-8."
        ) from None
    except (ValueError, LookupError, AttributeError) as error:  # From a tag, as in `!!int five`.
        raise jr.RefitError(f"{source}: not valid YAML: {error}") from None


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
        if mark and mark.buffer and character in mark.buffer[: mark.pointer + 1]:
            line = mark.buffer.partition(character)[0].count("\n") + 1
            problem += f". Line {line} has a {name}; YAML needs plain spaces"
    if mark and mark.buffer and re.match(_LIKE_A_COLLECTION, mark.buffer.splitlines()[mark.line]):
        problem += ". If the value is text, put it in quotes"
    return f"{source}{f':{mark.line + 1}' if mark else ''}: not valid YAML: {problem}"
