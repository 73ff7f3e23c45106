"""Writes the API reference, `docs/api/`, from the signatures and docstrings."""

import enum
import re
from collections.abc import Iterator
from typing import Any

from tools import public
from tools.public import Name

FOLDER = public.ROOT / "docs" / "api"

_WIDTH = 100
_NOTICE = "<!-- Written by `make reference`. To change it, edit the docstrings. -->"


def pages() -> dict[str, str]:
    """The text of each file."""
    namespaces = public.namespaces()
    blocks = {"README.md": _index(namespaces)} | {f"{x.path}.md": _page(x) for x in namespaces}
    return {file: "\n\n".join([_NOTICE, *parts]) + "\n" for file, parts in blocks.items()}


def _index(namespaces: list[Name]) -> Iterator[str]:
    yield "# API reference"
    yield "These are all the public names. A module that is not listed here may change."
    rows = [f"| [`{x.path}`]({x.path}.md) | {_summary(x)} |" for x in namespaces]
    yield "\n".join(["| namespace | holds |", "|---|---|", *rows])


def _page(namespace: Name) -> Iterator[str]:
    yield f"# `{namespace.path}`"
    yield from _docstring(namespace)
    names = public.names_in(namespace)
    rows = [f"| [`{x.name}`](#{_anchor(x, names)}) | {_summary(x)} |" for x in names]
    yield "\n".join(["| name | summary |", "|---|---|", *rows])
    for name in names:
        yield f"## `{name.name}`"
        first = public.public_path(name.source)
        if first != name.path and first and not first.startswith(f"{namespace.path}."):
            home, _, last = first.rpartition(".")
            yield f"The same as [`{first}`]({home}.md#{last.lower()})."
        elif name.source.is_attribute:
            yield _code(f"{name.name} = {public.spell_type(name.source.value)}")
            yield from _docstring(name)
        elif name.source.is_class:
            yield from _class(name)
        else:
            yield _signature(name)
            yield from _docstring(name)


def _anchor(name: Name, names: list[Name]) -> str:
    """Anchors have no case, so a later heading that differs only in that gets a number."""
    twins = [x.path for x in names if x.name.lower() == name.name.lower()]
    return name.name.lower() + (f"-{n}" if (n := twins.index(name.path)) else "")


def _class(cls: Name) -> Iterator[str]:
    if public.parameters_of(cls) is not None:
        yield _signature(cls)
    yield from _docstring(cls)
    members = public.members_of(cls)
    facts = [f"A subclass of `{base}`." for base in public.bases_of(cls.source)]
    if any(member.name == "__enter__" for member in members):
        facts.append("A context manager.")
    if facts:
        yield " ".join(facts)

    described = {x.name: x.description for s in _sections(cls, "attributes") for x in s.value}
    rows = []
    for member in (x for x in members if x.source.is_attribute):
        label, source = member.name, member.source
        if isinstance(member.live, enum.Enum):
            label += f" = {public.spell_value(member.live)}"
        elif source.annotation:
            label += f": {public.spell_type(source.annotation)}"
        text = described.pop(member.name, source.docstring.value if source.docstring else "")
        rows.append(_item(label, text))
    rows += [_item(label, text) for label, text in described.items()]
    if rows:
        yield "**Members**" if issubclass(cls.live, enum.Enum) else "**Attributes**"
        yield "\n".join(rows)
    for member in members:
        if member.source.is_function and (member.source.docstring or member.name[0] != "_"):
            yield f"### `{cls.name}.{member.name}`"
            yield _signature(member)
            yield from _docstring(member)


def _signature(name: Name) -> str:
    parameters = public.parameters_of(name, annotated=True) or []
    returns = name.source.is_function and name.source.returns
    end = f") -> {public.spell_type(returns)}" if returns else ")"
    if any(x.callable_path == "contextlib.contextmanager" for x in name.source.decorators):
        end = end.replace("Iterator[", "ContextManager[", 1)
    text = f"{name.name}({', '.join(parameters)}{end}"
    if len(text) > _WIDTH:
        text = "\n".join([f"{name.name}(", *(f"    {x}," for x in parameters), end])
    return _code(text)


def _sections(name: Name, kind: str | None = None) -> list[Any]:
    sections = name.source.docstring.parse(warnings=False) if name.source.docstring else []
    return [section for section in sections if kind in (None, section.kind.value)]


def _docstring(name: Name) -> Iterator[str]:
    for section in _sections(name):
        match section.kind.value:
            case "text":
                yield from map(_paragraph, section.value.split("\n\n"))
            case "examples":
                for _, text in section.value:
                    yield from map(_paragraph, text.split("\n\n"))
            case "parameters":
                yield "**Arguments**"
                yield "\n".join(_item(x.name, x.description) for x in section.value)
            case "raises":
                yield "**Raises**"
                yield "\n".join(_item(str(x.annotation), x.description) for x in section.value)
            case "returns" | "yields" as kind:
                # griffe makes an item of each line, and takes what precedes a colon for a name.
                lines = [f"{x.name}: " * bool(x.name) + x.description for x in section.value]
                yield f"**{kind.title()}.** {_prose(' '.join(lines))}"
            case "attributes":
                pass  # _class lists them, with their types.
            case kind:
                raise ValueError(f"{name.path}: {__file__} cannot show a section of {kind}.")


def _summary(name: Name) -> str:
    if name.source.docstring is None:
        return "A type alias." if name.source.is_attribute else ""
    return _prose(" ".join(name.source.docstring.value.split("\n\n")[0].split())).replace(
        "|", r"\|"
    )


def _item(label: str, text: str) -> str:
    return f"- `{label}`" + (f": {_prose(' '.join(text.split()))}" if text else "")


def _paragraph(text: str) -> str:
    if text.startswith(">>>"):
        return _code(text, "pycon")
    return text if text.startswith("    ") else _prose(text)


def _prose(text: str) -> str:
    """Docstrings mark code with double backticks. Outside it, HTML and emphasis are not meant."""
    pieces = re.split(r"``?(.+?)``?", text, flags=re.DOTALL)
    return "".join(
        f"`{piece}`" if number % 2 else re.sub(r"<(?=\S)|\*\*", r"\\\g<0>", piece)
        for number, piece in enumerate(pieces)
    )


def _code(text: str, language: str = "py") -> str:
    return f"```{language}\n{text}\n```"


if __name__ == "__main__":
    written = pages()
    for stale in {file.name for file in FOLDER.glob("*.md")} - set(written):
        (FOLDER / stale).unlink()
    for file, text in written.items():
        (FOLDER / file).write_text(text, encoding="utf-8")
