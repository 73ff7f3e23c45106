"""Runs a Publisher's ``export`` a few leaves at a time, so that its whole result never exists."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from jaxrefit.arrays.sharding import Array, concrete_spec, spec_of
from jaxrefit.arrays.tree import Batch, Tree
from jaxrefit.arrays.weights import flatten
from jaxrefit.core.errors import InputError, MismatchError
from jaxrefit.core.paths import Path, format_path
from jaxrefit.sync.narrowing import Narrowing
from jaxrefit.sync.tracing import Arguments, within_budget

# A program that makes some served leaves from all the trainer's, and the indices of those it makes.
_Stage = tuple[Callable[[list[Any]], list[jax.Array]], list[int]]


@dataclass(frozen=True)
class _Exported(Tree):
    """A tree whose ``leaves`` are those of the trainer, from which it makes each batch."""

    stages: dict[int, _Stage] = field(default_factory=dict)  # By the first index of each batch.
    _made: dict[int, jax.Array] = field(default_factory=dict)

    @property
    def is_resident(self) -> bool:
        return False

    def fetch(self, batch: Batch) -> Sequence[Array]:
        if batch.indices[0] not in self._made:
            self._made.clear()
            program, indices = self.stages[batch.indices[0]]
            self._made.update(zip(indices, program(list(self.leaves)), strict=True))
        return [self._made[i] for i in batch.indices]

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
        plan = self._plan[1]
        return _Exported(plan.paths, plan.specs, arguments.leaves, plan.stages)

    def _compile(
        self, export: Callable[[Any], Any], arguments: Arguments, may_span: bool
    ) -> _Exported:
        rebuild = arguments.rebuild  # The programs must not keep the first weights alive.
        paths: list[tuple[Path, ...]] = []

        @jax.jit
        def export_all(leaves: list[Any]) -> list[jax.Array]:
            served = flatten(export(rebuild(leaves)))
            paths[:] = served.paths
            for leaf, (path, *_) in zip(served.leaves, paths, strict=True):
                if not isinstance(leaf, jax.Array):
                    concrete_spec(leaf, path)
            return served.leaves

        # Only the compiler knows how the results are sharded on Auto axes.
        lowered = export_all.lower(arguments.leaves)
        outputs = zip(lowered.out_info, lowered.compile().output_shardings, paths, strict=True)
        specs = [
            spec_of(
                jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
                names[0],
                may_span=may_span,
            )
            for x, sharding, names in outputs
        ]
        plan = _Exported(list(paths), self._narrow(paths, specs), [])

        def stage(batches: list[Batch]) -> _Stage:
            indices = [i for batch in batches for i in batch.indices]

            def export_some(leaves: list[Any]) -> list[jax.Array]:
                served = export_all(leaves)  # What the others need is dead code, and is dropped.
                return [served[i].astype(plan.specs[i].dtype) for i in indices]

            return jax.jit(export_some, out_shardings=[specs[i].sharding for i in indices]), indices

        sizes = {n: batch.nbytes for n, batch in enumerate(plan.batches)}
        for run in within_budget(sizes, plan.scratch_bytes):
            batches = [plan.batches[n] for n in run]
            plan.stages.update(dict.fromkeys([x.indices[0] for x in batches], stage(batches)))
        return plan
