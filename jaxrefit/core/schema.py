"""What a tree holds, apart from its values: paths, shapes and dtypes."""

import difflib
import functools
import json
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxrefit.core import dtypes
from jaxrefit.core.dtypes import DTYPE_NAMES, Shape
from jaxrefit.core.errors import MismatchError, listed
from jaxrefit.core.paths import Path, format_path

MAX_AXES = 63  # NumPy has 64, and leaves are stacked along one more.
_PROBLEMS_SHOWN = 8
_ADVICE = (
    "Both sides need the same paths, shapes and dtypes. "
    "A Publisher's export= and dtype= can convert them."
)


class LeafInfo(NamedTuple):
    paths: tuple[Path, ...]
    shape: Shape
    dtype: np.dtype

    @property
    def word_shape(self) -> Shape:
        return dtypes.word_shape(self.shape, self.dtype)

    @property
    def word_dtype(self) -> np.dtype:
        return dtypes.word_dtype(self.dtype)

    def describe(self) -> str:
        return f"{DTYPE_NAMES[self.dtype]}{list(self.shape)}"


@dataclass(frozen=True)
class Schema:
    """The leaves of a tree, in the order that numbers them."""

    leaves: tuple[LeafInfo, ...]

    def __hash__(self) -> int:
        return hash(self.canonical)  # Bytes remember their hash, and a tuple of leaves does not.

    @functools.cached_property
    def elements(self) -> int:
        return sum(math.prod(leaf.shape) for leaf in self.leaves)

    @functools.cached_property
    def words(self) -> np.ndarray:
        """The number of words in each leaf."""
        return np.array([math.prod(leaf.word_shape) for leaf in self.leaves], np.int64)

    @functools.cached_property
    def kinds(self) -> list[int]:
        """For each leaf, a number that it shares with the leaves of its shape and dtype."""
        numbers: dict[tuple[Any, ...], int] = {}
        return [numbers.setdefault(leaf[1:], len(numbers)) for leaf in self.leaves]

    @functools.cached_property
    def nbytes(self) -> int:
        return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in self.leaves)

    @functools.cached_property
    def canonical(self) -> bytes:
        """What the digest covers. Ties are left out, so a module and its state agree."""
        rows = [(leaf.paths[0], leaf.shape, DTYPE_NAMES[leaf.dtype]) for leaf in self.leaves]
        return json.dumps(rows, separators=(",", ":")).encode()

    def match(self, given: "Schema", source: str, advice: str = _ADVICE) -> np.ndarray:
        """For each leaf of ``given``, the number of the leaf here that it holds.

        A tied leaf may be held under any of its paths, or as copies under several. ``source`` says
        what this schema describes, for the error.
        """
        if given == self:
            return np.arange(len(self.leaves))
        numbers = {path: n for n, leaf in enumerate(self.leaves) for path in leaf.paths}
        matches, extra, problems = [], [], []
        for leaf in given.leaves:
            name = format_path(leaf.paths[0])
            found = sorted({numbers[path] for path in leaf.paths if path in numbers})
            matches.extend(found)
            if not found:
                extra.append(name)
                problems.append(f"{name}: in the given weights, but not in {source}")
            elif len(found) > 1:
                tied = " and ".join(format_path(path) for path in leaf.paths)
                problems.append(f"{tied}: tied in the given weights, but separate in {source}")
            elif (expected := self.leaves[found[0]])[1:] != leaf[1:]:
                problems.append(f"{name}: expected {expected.describe()}, found {leaf.describe()}")
        for count, n in enumerate(sorted(set(range(len(self.leaves))).difference(matches))):
            name = format_path(self.leaves[n].paths[0])
            near = difflib.get_close_matches(name, extra, 1) if count < _PROBLEMS_SHOWN else []
            hint = f" (renamed to {near[0]}?)" if near else ""
            problems.insert(2 * count, f"{name}: in {source}, but not in the given weights{hint}")
        if problems:
            raise MismatchError(
                f"The given weights do not have the leaves of {source}:{listed(problems)}\n{advice}"
            )
        return np.array(matches, dtype=np.int64)
