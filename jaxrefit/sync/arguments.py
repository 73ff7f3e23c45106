"""Any kind of weights as the arguments of a jitted function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxrefit.arrays.flax_compat import AS_GRAPH
from jaxrefit.arrays.sharding import concrete_spec, jax_holds
from jaxrefit.arrays.weights import flatten, has_modules
from jaxrefit.core.errors import InputError
from jaxrefit.core.paths import Path, format_path


@dataclass(frozen=True)
class Arguments:
    """Weights as the arguments of a jitted function.

    Attributes:
        leaves: All their arrays, RNG state included.
        rebuild: Makes the same kind of weights from tracers. It keeps none of ``leaves`` alive.
        key: Equal for two sets of weights if a trace of the one serves the other.
    """

    leaves: list[Any]
    rebuild: Callable[[Sequence[Any]], Any]
    key: tuple[Any, ...]

    @staticmethod
    def of(weights: Any, *, allow_abstract: bool = False) -> "Arguments":
        flat = flatten(weights)
        for leaf, (path, *_) in zip(flat.leaves, flat.paths, strict=True):
            if isinstance(leaf, np.ndarray):
                check_jax_holds(leaf.dtype, path, "export")
            is_live = isinstance(leaf, jax.Array) and not leaf.is_deleted()
            is_live |= allow_abstract and isinstance(leaf, jax.ShapeDtypeStruct)
            if not (is_live or isinstance(leaf, int | float)):  # jit also takes keys and numbers.
                concrete_spec(leaf, path)
        graph, state = nnx.split(weights, **AS_GRAPH) if has_modules(weights) else (None, weights)
        leaves, treedef = jax.tree.flatten(state)

        def rebuild(tracers: Sequence[Any]) -> Any:
            state = jax.tree.unflatten(treedef, tracers)
            return state if graph is None else nnx.merge(graph, state)

        kinds = [(jax.typeof(leaf), getattr(leaf, "sharding", None)) for leaf in leaves]
        return Arguments(leaves, rebuild, (graph, treedef, kinds))


def check_jax_holds(dtype: np.dtype, path: Path, what: str) -> None:
    if not jax_holds(dtype):
        raise InputError(
            f"{format_path(path)}: {what} runs under jax.jit, which would turn this {dtype} into "
            f"{jax.dtypes.canonicalize_dtype(dtype)}. Convert it first, or enable x64."
        )
