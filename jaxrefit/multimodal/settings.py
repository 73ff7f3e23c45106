"""Reads the settings of a Hugging Face processor or model, from an object or a dict."""

from collections.abc import Mapping
from typing import Any

from jaxrefit.core.errors import check_count
from jaxrefit.multimodal.config import check_kind


class Settings:
    """Reads attributes and keys alike. A value that is None counts as absent."""

    def __init__(
        self,
        source: Any,
        defaults: Mapping[str, Any] | None = None,
        overrides: Mapping[str, Any] | None = None,
    ) -> None:
        self.source = source
        self.defaults = defaults
        self.overrides = overrides

    def get(self, *names: str) -> Any:
        """The first that is set of dotted ``names``: in the overrides, source or defaults."""
        return self._find(names)[1]

    def count(self, *names: str) -> int | None:
        name, value = self._find(names)
        return None if value is None else as_count(name, value)

    def flag(self, name: str, default: bool) -> bool:
        value = self.get(name)
        if value is not None:
            check_kind(name, value, bool)
        return default if value is None else value

    def size(self, *names: str) -> tuple[int, int] | None:
        """A height and a width, from one number, a pair, or fields with those names."""
        name, value = self._find(names)
        if value is None:
            return None
        if isinstance(value, list | tuple) and len(value) == 2:
            return as_count(name, value[0]), as_count(name, value[1])
        if isinstance(value, list | tuple | str | float) or hasattr(value, "__index__"):
            return as_count(name, value), as_count(name, value)
        height, width = _field(value, "height"), _field(value, "width")
        if height is None and width is None:
            return None
        if name in ("patch_size", "patch_dim"):
            height, width = height or width, width or height
        return as_count(f"{name}.height", height), as_count(f"{name}.width", width)

    def _find(self, names: tuple[str, ...]) -> tuple[str, Any]:
        for source in (self.overrides, self.source, self.defaults):
            for name in names:
                head, *rest = name.split(".")
                if source is self.defaults and _field(self.source, head) is not None:
                    continue  # A size of another form is not completed from the default one.
                value = _field(source, head)
                for part in rest:
                    value = _field(value, part)
                if value is not None:
                    return name, value
        return names[0], None


def _field(source: Any, name: str) -> Any:
    return source.get(name) if isinstance(source, Mapping) else getattr(source, name, None)


def as_count(name: str, value: Any, minimum: int = 1) -> int:
    """An integer, which a JSON writer may have spelled as 224.0."""
    is_whole = isinstance(value, float) and value.is_integer()
    return check_count(name, int(value) if is_whole else value, minimum)
