"""The one runner of a function of the weights, behind ``export=``, ``transform=`` and ``dtype=``.

It gives what ``jax.jit`` gives, but a few results at a time, so that they never exist all at once.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, Sharding

from jaxrefit.arrays.sharding import Array, concrete_spec
from jaxrefit.arrays.transfers import own_settings
from jaxrefit.arrays.weights import flatten
from jaxrefit.core.errors import InputError
from jaxrefit.core.paths import Path
from jaxrefit.core.schema import LeafInfo, Schema
from jaxrefit.sync.arguments import check_jax_holds
from jaxrefit.sync.narrowing import Narrowing
from jaxrefit.sync.slicing import Slicer, captured_values, structure_of

Program = Callable[..., list[jax.Array]]


class Value(NamedTuple):
    """The result with some ``number``.

    It ``is_temporary`` if it was computed for this purpose, and so may become a leaf uncopied.
    """

    number: int
    array: Array
    is_temporary: bool


def within_budget(sizes: Mapping[int, int], budget: int) -> list[list[int]]:
    """The keys in order, cut into runs of one key or of at most ``budget`` bytes."""
    runs: list[list[int]] = []
    room = -1
    for key, size in sizes.items():
        if size > room:
            runs.append([])
            room = budget
        runs[-1].append(key)
        room -= size
    return runs


@dataclass(frozen=True)
class Part:
    """Results that read the same inputs, and that one program makes.

    Attributes:
        inputs: Their numbers. Those past the leaves are the function's constants.
        results: Their numbers.
        program: The same for all parts that do the same steps, as a model's layers do. It is None
            if the results are inputs as they are.
    """

    inputs: tuple[int, ...]
    results: tuple[int, ...]
    program: Program | None


class Runner:
    """A function from a list of leaves to weights, traced once. ``narrowing`` follows it.

    Args:
        leaves: Arrays like those that it will be run on. They may be abstract.
        name: What errors call the function.

    Attributes:
        schema: The leaves of the result.
        captured: What the function closes over. It reads those arrays at every run.
        mutable_inputs: The numbers of the constants that are a ``jax.Ref``, and so may change.
    """

    def __init__(
        self,
        function: Callable[[list[Any]], Any],
        leaves: list[Any],
        narrowing: Narrowing,
        name: str,
    ) -> None:
        paths: list[tuple[Path, ...]] = []

        def flat_function(leaves: list[Any]) -> list[jax.Array]:
            served = flatten(function(leaves))
            paths[:] = served.paths
            for leaf, (path, *_) in zip(served.leaves, paths, strict=True):
                if not isinstance(leaf, jax.Array):
                    check_jax_holds(concrete_spec(leaf, path).dtype, path, name)
            dtypes = narrowing.dtypes(paths, [leaf.dtype for leaf in served.leaves])
            pairs = zip(served.leaves, dtypes, strict=True)
            return [leaf if leaf.dtype == dtype else leaf.astype(dtype) for leaf, dtype in pairs]

        self._mesh = _callers_mesh(leaves)
        with self._context():
            self._closed = jax.make_jaxpr(flat_function)(leaves)
        # JAX has no public name for these two effects.
        if {type(x).__name__ for x in self._closed.effects} & {"WriteEffect", "AccumEffect"}:
            raise InputError(
                f"{name}: expected a function of the weights alone, found one that writes to a "
                "jax.Ref from outside. It runs in pieces, and more than once. Make the Ref inside "
                "the function, or write to it before the call."
            )
        self._slicer = Slicer(self._closed.jaxpr)
        self._programs: dict[Hashable, Program] = {}
        results = zip(paths, self._closed.out_avals, strict=True)
        self.schema = Schema(tuple(LeafInfo(names, x.shape, x.dtype) for names, x in results))
        self.captured = list(captured_values(self._closed))
        constants = enumerate(self._closed.consts, len(leaves))
        self.mutable_inputs = {number for number, x in constants if isinstance(x, jax.Ref)}

    def shardings(self, leaves: Sequence[Any]) -> list[Sharding]:
        """Where ``jax.jit`` would put each result. On Auto axes, only the compiler knows that."""
        are_refs = [isinstance(x, jax.Ref) for x in self._closed.consts]

        def run_all(values: list[Any], leaves: Sequence[Any]) -> list[jax.Array]:
            pairs = zip(values, are_refs, strict=True)
            constants = [jax.new_ref(x) if is_ref else x for x, is_ref in pairs]
            return jax.core.eval_jaxpr(self._closed.jaxpr, constants, *leaves)

        with self._context():
            # A Ref goes in as its value, since JAX would count it among the results.
            values = [x[...] if isinstance(x, jax.Ref) else x for x in self._closed.consts]
            return jax.jit(run_all).lower(values, leaves).compile().output_shardings

    def parts(
        self,
        budget: int,
        results: Iterable[int] | None = None,
        shardings: Sequence[Sharding] | None = None,
    ) -> list[Part]:
        """Some results, or all, in parts of one result or of at most ``budget`` bytes.

        Args:
            shardings: Where each of all the results must lie. With None, the compiler chooses.
        """
        groups: dict[tuple[tuple[int, ...], bool], dict[int, int]] = defaultdict(dict)
        for number in range(len(self.schema.leaves)) if results is None else results:
            inputs, equations = self._slicer.needs([number])
            is_input = bool(inputs) and not equations and shardings is None
            groups[inputs, is_input][number] = self._nbytes(number)
        parts = []
        for (inputs, is_input), sizes in groups.items():
            for some in within_budget(sizes, budget):
                program = None if is_input else self._program(some, shardings)
                parts.append(Part(inputs, tuple(some), program))
        return parts

    def run(self, parts: Iterable[Part], leaves: Sequence[Any]) -> list[Value]:
        """The results of some parts."""
        everything = [*leaves, *self._closed.consts]
        values = []
        with self._context():
            for part in parts:
                inputs = [everything[number] for number in part.inputs]
                if part.program is None:
                    values += [Value(number, inputs[0], False) for number in part.results]
                    continue
                for number, array in zip(part.results, part.program(*inputs), strict=True):
                    values.append(Value(number, array, True))
        return values

    def run_in_batches(
        self, parts: Sequence[Part], leaves: Sequence[Any], budget: int
    ) -> Iterator[list[Value]]:
        """``run``, for one part or for at most ``budget`` bytes at a time."""
        sizes = {n: sum(map(self._nbytes, part.results)) for n, part in enumerate(parts)}
        for some in within_budget(sizes, budget):
            yield self.run([parts[n] for n in some], leaves)

    def _nbytes(self, number: int) -> int:
        leaf = self.schema.leaves[number]
        return math.prod(leaf.shape) * leaf.dtype.itemsize

    def _program(self, results: Sequence[int], shardings: Sequence[Sharding] | None) -> Program:
        jaxpr = self._slicer.slice(results)
        wanted = None if shardings is None else [shardings[number] for number in results]
        key = structure_of(jaxpr), tuple(wanted or ())
        if key not in self._programs:

            def transform_part(*leaves: Any) -> list[jax.Array]:
                return jax.core.eval_jaxpr(jaxpr, [], *leaves)

            self._programs[key] = jax.jit(transform_part, out_shardings=wanted)
        return self._programs[key]

    @contextlib.contextmanager
    def _context(self) -> Iterator[None]:
        mesh = contextlib.nullcontext if self._mesh is None else jax.set_mesh
        with own_settings(), mesh(self._mesh):
            yield


def _callers_mesh(leaves: Sequence[Any]) -> Mesh | None:
    """The mesh in scope, if the leaves lie on it. Any other would clash with them."""
    mesh = jax.sharding.get_mesh()
    meshes = {getattr(getattr(leaf, "sharding", None), "mesh", None) for leaf in leaves}
    return mesh if meshes - {None} == {mesh} else None
