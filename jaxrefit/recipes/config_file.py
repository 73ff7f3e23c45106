"""Reads a run's YAML file, and words each mistake for the person who typed it."""

import difflib
import typing
from pathlib import Path
from typing import Any

import pydantic
import yaml

import jaxrefit as jr

from .config import RunConfig, Section

_Key = tuple[str, ...]
_KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text, for the schema to parse by the type of their key.

    YAML 1.1 would guess: to it `1e-6` is text, `010` is 8, and `no` is false.
    """

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag in _KEPT_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def load_config(path: str | Path) -> RunConfig:
    """Reads and validates a config. The error lists every mistake, with its line and key."""
    file = Path(path).expanduser()
    lines: dict[_Key, int] = {}
    try:
        text = file.read_bytes()  # As bytes, so that PyYAML honours a byte-order mark.
        _find_keys(file, yaml.compose(text, _TextLoader), (), lines)
        settings = yaml.load(text, _TextLoader)
    except OSError as error:
        raise jr.RefitError(f"{file}: cannot read the config: {error.strerror}") from None
    except RecursionError:
        raise jr.RefitError(f"{file}: an alias refers to a mapping that contains it") from None
    except yaml.MarkedYAMLError as error:
        raise jr.RefitError(_describe_syntax(file, error)) from None
    except yaml.reader.ReaderError as error:
        raise jr.RefitError(
            f"{file}: expected UTF-8 text, found something else at offset {error.position} "
            f"({error.reason}). Save the file as UTF-8."
        ) from None
    except ValueError as error:  # From an explicit tag, such as `!!int five`.
        raise jr.RefitError(f"{file}: not valid YAML: {error}") from None
    try:
        config = RunConfig.model_validate(settings)
    except pydantic.ValidationError as error:
        messages = [_describe(file, lines, mistake) for mistake in error.errors()]
        raise jr.RefitError("\n".join(messages)) from None
    # A bare `checkpoint:` asks for something, but would be read as if it were left out.
    for name in (name for name, section in settings.items() if section is None):
        mistake = {"loc": (name,), "type": "model_type", "input": None}
        raise jr.RefitError(_describe(file, lines, mistake))
    return config


def _find_keys(file: Path, node: yaml.Node | None, parent: _Key, lines: dict[_Key, int]) -> None:
    """Records the line of each key, and refuses a repeated one: PyYAML would keep the last."""
    if not isinstance(node, yaml.MappingNode):
        return
    for name, value in node.value:
        key, line = (*parent, str(name.value)), name.start_mark.line + 1
        if key in lines:
            raise jr.RefitError(
                f"{file}:{line}: {'.'.join(key)}: already set on line {lines[key]}. Keep one."
            )
        lines[key] = line
        _find_keys(file, value, key, lines)


def _describe_syntax(file: Path, error: yaml.MarkedYAMLError) -> str:
    mark, problem = error.problem_mark, ", ".join(filter(None, [error.context, error.problem]))
    # These two look like spaces, and the parser may stumble only on a later line.
    for character, name in (("\t", "tab"), ("\xa0", "no-break space")):
        if mark and mark.buffer and character in mark.buffer[: mark.pointer + 1]:
            line = mark.buffer.partition(character)[0].count("\n") + 1
            problem += f". Line {line} has a {name}; YAML needs plain spaces"
    return f"{file}{f':{mark.line + 1}' if mark else ''}: not valid YAML: {problem}"


def _describe(file: Path, lines: dict[_Key, int], mistake: Any) -> str:
    key: _Key = tuple(map(str, mistake["loc"]))
    nearest = next((key[:n] for n in range(len(key), 0, -1) if key[:n] in lines), None)
    where = f"{file}:{lines[nearest]}" if nearest else str(file)
    found = "nothing" if mistake["input"] is None else repr(mistake["input"])
    match mistake["type"]:
        case "extra_forbidden":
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
    return ": ".join(filter(None, [where, ".".join(key), problem]))


def _unknown_key(key: _Key) -> str:
    """Suggests a near key, from the same section if possible: the indentation may be the slip."""
    known = _keys(RunConfig)
    for candidates in ([k for k in known if k[:-1] == key[:-1]], known):
        by_name = {candidate[-1]: candidate for candidate in candidates}
        for near in difflib.get_close_matches(key[-1].lower(), by_name, n=1, cutoff=0.7):
            return f"unknown key. Did you mean {'.'.join(by_name[near])}?"
    return f"unknown key; expected one of {_names_under(key[:-1])}"


def _names_under(parent: _Key) -> str:
    return ", ".join(key[-1] for key in _keys(RunConfig) if key[:-1] == parent)


def _keys(section: type[Section]) -> list[_Key]:
    keys: list[_Key] = []
    for name, field in section.model_fields.items():
        keys.append((name,))
        for kind in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Section):
                keys += [(name, *key) for key in _keys(kind)]
    return keys
