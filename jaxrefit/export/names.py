"""Leaves by dotted name."""

from typing import Any

from jaxrefit.arrays.weights import flatten
from jaxrefit.core.errors import InputError
from jaxrefit.core.paths import Path


class Named:
    """The leaves of some weights by name. A tied leaf stands under each of its paths."""

    def __init__(self, weights: Any, where: str) -> None:
        self.leaves: dict[str, Any] = {}
        self._paths: dict[str, Path] = {}
        self._where = where
        flat = flatten(weights)
        for leaf, paths in zip(flat.leaves, flat.paths, strict=True):
            for path in paths:
                self.add(".".join(path), leaf)
                self._paths[".".join(path)] = path

    def add(self, name: str, leaf: Any) -> None:
        if name in self.leaves:
            raise InputError(f"{self._where}: two leaves would be named {name!r}. Rename one.")
        self.leaves[name] = leaf

    def tree(self) -> Any:
        """Nested dicts. A name that was given keeps its keys, and a new one is cut at its dots."""
        paths = {self._paths.get(name, tuple(name.split("."))): name for name in self.leaves}
        try:
            return nested({path: self.leaves[name] for path, name in paths.items()})
        except InputError as error:
            raise InputError(f"{self._where}: {error}") from None


def nested(leaves: dict[Path, Any]) -> Any:
    """The dicts in which each leaf has its path."""
    if list(leaves) == [()]:
        return leaves[()]
    root: dict[str, Any] = {}
    for path, leaf in leaves.items():
        node = root
        for depth in range(len(path)):
            if path[:depth] in leaves:
                raise InputError(
                    f"{'.'.join(path[:depth])!r} would be a leaf, and also hold "
                    f"{'.'.join(path)!r}. Rename one."
                )
            node = node.setdefault(path[depth], leaf if depth == len(path) - 1 else {})
    return root
