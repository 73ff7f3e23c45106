"""The patterns that choose and rename leaves by their dotted names."""

import difflib
import re
from collections.abc import Iterable, Sequence

from jaxrefit.core.errors import InputError

Patterns = str | Sequence[str]


class Pattern:
    """A whole dotted name, in which ``*`` stands for any text, and for as little as it can.

    ``where`` is the transform or the argument that it belongs to, for errors.
    """

    def __init__(self, text: object, where: str) -> None:
        if not isinstance(text, str) or not text:
            raise InputError(
                f"{where}: expected a dotted name, such as 'layers.*.kernel', found {text!r:.80}."
            )
        self.text, self.where, self._parts = text, where, text.split("*")
        self._expression = re.compile("(.*?)".join(map(re.escape, self._parts)), re.DOTALL)

    def match(self, name: str) -> tuple[str, ...] | None:
        """The text of each star, if ``name`` matches."""
        found = self._expression.fullmatch(name)
        return None if found is None else found.groups()

    def fill(self, stars: Sequence[str]) -> str:
        return "".join(part + star for part, star in zip(self._parts, (*stars, ""), strict=True))

    def twin(self, text: object) -> "Pattern":
        """A pattern that this one's matches can fill."""
        other = Pattern(text, self.where)
        if len(other._parts) != len(self._parts):
            raise InputError(
                f"{self.where}: expected as many stars in {text!r} as in {self.text!r}, since each "
                "star carries its text over."
            )
        return other

    def find(self, names: Iterable[str]) -> dict[str, tuple[str, ...]]:
        """The names that match, each with the text of its stars. None at all is an error."""
        names = list(names)
        found = {name: stars for name in names if (stars := self.match(name)) is not None}
        if not found:
            raise self.unused(names)
        return found

    def unused(self, names: Sequence[str]) -> InputError:
        near = difflib.get_close_matches(self.text, names, 4, cutoff=0)
        return InputError(
            f"{self.where}: {self.text!r} matches none of the {len(names)} names, of which the "
            f"nearest are {near}. A pattern is a whole name, with * for any text."
        )


def patterns_of(texts: Patterns, where: str) -> list[Pattern]:
    several = isinstance(texts, list | tuple) and len(texts) > 0
    return [Pattern(text, where) for text in (texts if several else [texts])]


def chosen(patterns: Sequence[Pattern], names: Iterable[str]) -> list[str]:
    """The names that any pattern matches, once each. Every pattern must match one."""
    names = list(names)
    return list({name: None for pattern in patterns for name in pattern.find(names)})
