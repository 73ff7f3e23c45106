"""Runs a Publisher's ``export`` a few leaves at a time, so that its whole result never exists."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from jaxrefit.arrays.sharding import Array, spec_of
from jaxrefit.arrays.tree import Batch, Tree
from jaxrefit.arrays.weights import flatten
from jaxrefit.core.errors import InputError, MismatchError
from jaxrefit.core.paths import format_path
from jaxrefit.sync.arguments import Arguments
from jaxrefit.sync.narrowing import Narrowing
from jaxrefit.sync.runner import Part, Runner


@dataclass(frozen=True)
class _Exported(Tree):
    """A tree whose ``leaves`` are those of the trainer, from which it makes each batch.

    Attributes:
        parts: Those that make each batch, by its first index.
    """

    runner: Runner
    parts: Mapping[int, list[Part]]

    @property
    def is_resident(self) -> bool:
        return False

    def fetch(self, batch: Batch) -> Sequence[Array]:
        values = self.runner.run(self.parts[batch.indices[0]], self.leaves)
        made = {value.number: value.array for value in values}
        return [made[i] for i in batch.indices]

    def _reordered(self, order: list[int]) -> Tree:
        moved = next(self.paths[i][0] for n, i in enumerate(order) if n != i)
        raise MismatchError(
            f"export now ties its results differently, near {format_path(moved)}. "
            "Publish them with a new Publisher."
        )


class Exporter:
    """Turns the trainer's weights into the served tree: ``export``, and then ``dtype``."""

    def __init__(self, export: Callable[[Any], Any] | None, dtype: Any) -> None:
        if export is not None and not callable(export):
            raise InputError(f"export: expected a function of the weights, found {export!r}.")
        self._export, self._narrow = export, Narrowing(dtype)
        self._plan: tuple[Any, _Exported] | None = None
        self.has_function = export is not None

    def __call__(self, weights: Any, *, may_span: bool = False) -> Tree:
        if self._export is None:
            tree = Tree.of(flatten(weights), may_span=may_span)
            return Tree(tree.paths, self._narrow(tree.paths, tree.specs), tree.leaves)
        arguments = Arguments.of(weights)
        if self._plan is None or self._plan[0] != arguments.key:
            self._plan = arguments.key, self._compile(self._export, arguments, may_span)
        return replace(self._plan[1], leaves=arguments.leaves)

    def _compile(
        self, export: Callable[[Any], Any], arguments: Arguments, may_span: bool
    ) -> _Exported:
        rebuild = arguments.rebuild  # The programs must not keep the first weights alive.
        runner = Runner(lambda x: export(rebuild(x)), arguments.leaves, self._narrow, "export")
        shardings = runner.shardings(arguments.leaves)
        paths = [leaf.paths for leaf in runner.schema.leaves]
        specs = []
        for leaf, sharding in zip(runner.schema.leaves, shardings, strict=True):
            result = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)
            specs.append(spec_of(result, leaf.paths[0], may_span=may_span))
        parts = {}
        for batch in Tree(paths, specs, ()).batches:
            parts[batch.indices[0]] = runner.parts(batch.nbytes, batch.indices, shardings)
        return _Exported(paths, specs, (), runner, parts)
