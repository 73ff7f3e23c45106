"""Weights made ready for device work: checked, named and batched."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxrefit.core.batches import Batch, make_batches, scratch_bytes
from jaxrefit.core.bits import Array
from jaxrefit.core.errors import MismatchError
from jaxrefit.core.paths import Path, format_path
from jaxrefit.core.schema import Schema
from jaxrefit.core.sharding import Layout, concrete_layout, layout_of
from jaxrefit.core.transfers import to_device
from jaxrefit.core.weights import Flat


@dataclass(frozen=True)
class Tree:
    """Leaves with their paths and layouts.

    A leaf may be of a wider dtype than its layout's; programs cast it as they read it.
    """

    paths: Sequence[tuple[Path, ...]]
    layouts: Sequence[Layout]
    leaves: Sequence[Any]

    @staticmethod
    def of(flat: Flat, *, allow_abstract: bool = False, may_span: bool = False) -> "Tree":
        describe = layout_of if allow_abstract else concrete_layout
        pairs = zip(flat.leaves, flat.paths, strict=True)
        layouts = [describe(leaf, paths[0], may_span=may_span) for leaf, paths in pairs]
        return Tree(flat.paths, layouts, flat.leaves)

    @functools.cached_property
    def schema(self) -> Schema:
        return Schema.of(self.paths, self.layouts)

    @functools.cached_property
    def batches(self) -> list[Batch]:
        return make_batches(self.layouts)

    @functools.cached_property
    def scratch_bytes(self) -> int:
        return scratch_bytes(self.layouts)

    @property
    def is_resident(self) -> bool:
        """Whether ``load`` gives the leaves themselves, and so takes no memory."""
        return not any(batch.layout.on_host for batch in self.batches)

    def is_like(self, other: "Tree") -> bool:
        """Whether the two differ in nothing but their leaves' values."""
        return self.paths == other.paths and self.layouts == other.layouts

    def aligned(self, schema: Schema, source: str) -> "Tree":
        """One leaf for each of ``schema``, in its order. ``source`` is as in ``Schema.match``."""
        numbers = schema.match(self.schema, source)
        if np.array_equal(numbers, np.arange(len(numbers))):
            return self
        _, first = np.unique(numbers, return_index=True)
        if len(first) < len(numbers):
            copies = np.flatnonzero(numbers == np.bincount(numbers).argmax()).tolist()
            tied = " and ".join(format_path(self.paths[i][0]) for i in copies)
            raise MismatchError(
                f"{tied}: tied in {source}, but separate in the others. Tie both or neither."
            )
        return self._reordered(first.tolist())

    def _reordered(self, order: list[int]) -> "Tree":
        columns: tuple[Sequence[Any], ...] = (self.paths, self.layouts, self.leaves)
        return Tree(*([column[i] for i in order] for column in columns))

    def fetch(self, batch: Batch) -> Sequence[Array]:
        """A batch's leaves. A subclass may make them on demand."""
        return batch.pick(self.leaves)

    def load(self, batch: Batch) -> list[jax.Array]:
        """A batch's leaves, as arguments for a program."""
        return to_device(self.fetch(batch), batch.layout)
