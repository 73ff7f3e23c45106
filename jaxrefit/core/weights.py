"""Any kind of weights as a flat list of named leaves, and back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import jax
import numpy as np
from flax import nnx
from flax.core.meta import AxisMetadata

from jaxrefit.core.errors import InputError
from jaxrefit.core.paths import Path, format_path, to_path

_NOT_WEIGHTS = (nnx.RngState, nnx.Cache, nnx.Intermediate)
_CONTAINERS = (nnx.Module, nnx.Variable, AxisMetadata)

# Builds one node from the new leaves, which are in the order of discovery.
_Builder = Callable[[Sequence[Any]], Any]


@dataclass(frozen=True)
class Flat:
    """The leaves of some weights, sorted by path.

    Attributes:
        leaves: The values as they were found.
        paths: For each leaf, its paths. A tied leaf has several; ``nnx.state`` shows the first.
        rebuild: Puts new leaves in the same kind of tree. A module is updated in place.
    """

    leaves: list[Any]
    paths: list[tuple[Path, ...]]
    rebuild: Callable[[Sequence[Any]], Any]


def flatten(weights: Any) -> Flat:
    """Flattens a pytree, an ``nnx.State`` or a module, less RNG state, caches and intermediates."""
    walk = _Walk()
    build = walk.tree(weights, [()])
    for first, second in pairwise(sorted(path for paths in walk.paths for path in paths)):
        if first == second:
            raise InputError(
                f"Two leaves have the path {format_path(first)}, as the keys 0 and '0' would. "
                "Rename one of them."
            )
    order = sorted(range(len(walk.leaves)), key=lambda i: walk.paths[i][0])

    def rebuild(leaves: Sequence[Any]) -> Any:
        return build([leaves[i] for i in np.argsort(order)])

    return Flat([walk.leaves[i] for i in order], [tuple(walk.paths[i]) for i in order], rebuild)


def has_modules(weights: Any) -> bool:
    nodes = jax.tree.leaves(weights, lambda x: isinstance(x, _CONTAINERS))
    return any(isinstance(node, nnx.Module) for node in nodes)


def clone_modules(weights: Any) -> Any:
    """The same arrays, in a tree that can be rebuilt without changing the modules in this one."""
    return nnx.clone(weights, graph=True) if has_modules(weights) else weights


class _Walk:
    """Collects leaves. ``homes`` are all the paths that lead to the node being visited."""

    def __init__(self) -> None:
        self.leaves: list[Any] = []
        self.paths: list[list[Path]] = []
        self._variables: dict[int, tuple[range, int]] = {}  # id -> its leaves, its path's length

    def tree(self, tree: Any, homes: list[Path]) -> _Builder:
        if isinstance(tree, jax.Array | np.ndarray):
            return self._leaf(tree, homes)
        nodes, treedef = jax.tree.flatten_with_path(tree, lambda x: isinstance(x, _CONTAINERS))
        builders = []
        for keys, node in nodes:
            path = to_path(keys)
            builders.append(self._node(node, [home + path for home in homes]))
        return lambda new: jax.tree.unflatten(treedef, [build(new) for build in builders])

    def _node(self, node: Any, homes: list[Path]) -> _Builder:
        if isinstance(node, _NOT_WEIGHTS):
            return lambda new: node
        if isinstance(node, nnx.Module):
            return self._module(node, homes)
        if isinstance(node, nnx.Variable):
            value = self.tree(node.get_raw_value(), homes)
            return lambda new: _with_value(node.copy(), value(new))
        if isinstance(node, AxisMetadata):
            boxed = self.tree(_unboxed(node), homes)
            return lambda new: node.replace_boxed(boxed(new))
        return self._leaf(node, homes)

    def _leaf(self, leaf: Any, homes: list[Path]) -> _Builder:
        index = len(self.leaves)
        self.leaves.append(np.asarray(leaf) if isinstance(leaf, np.generic) else leaf)
        self.paths.append(homes)
        return lambda new: new[index]

    def _module(self, module: nnx.Module, homes: list[Path]) -> _Builder:
        shared = [[to_path(keys) for keys in paths] for paths in nnx.find_duplicates(module)]
        variables: list[tuple[nnx.Variable, _Builder]] = []
        attributes: dict[Any, _Builder] = {}
        for keys, node in nnx.iter_graph(module, graph=True):
            is_array = isinstance(node, jax.Array | np.ndarray | jax.ShapeDtypeStruct)
            if not (is_array or isinstance(node, nnx.Variable)) or isinstance(node, _NOT_WEIGHTS):
                continue
            paths = [home + path for home in homes for path in _aliases(to_path(keys), shared)]
            if is_array:
                attributes[keys] = self._leaf(node, paths)
            elif id(node) in self._variables:  # Another module of the same tree holds it too.
                indices, depth = self._variables[id(node)]
                for i in indices:
                    self.paths[i] = self.paths[i] + [p + self.paths[i][0][depth:] for p in paths]
            else:
                start = len(self.leaves)
                variables.append((node, self.tree(node.get_raw_value(), paths)))
                self._variables[id(node)] = range(start, len(self.leaves)), len(paths[0])

        def build(new: Sequence[Any]) -> nnx.Module:
            for variable, value in variables:
                _with_value(variable, value(new))
            if attributes:
                flat = {keys: value(new) for keys, value in attributes.items()}
                nnx.update(module, nnx.from_flat_state(flat))
            return module

        return build


def _aliases(path: Path, shared: list[list[Path]]) -> list[Path]:
    """Every path of a node, given its first one and the groups of paths that meet at a node."""
    paths = [path]
    for known in paths:  # The list grows as it is read, since sharing can nest.
        for first, *others in shared:
            if known[: len(first)] == first:
                # A child that points back at its parent would give endless paths.
                ways = (other for other in others if other[: len(first)] != first)
                found = (way + known[len(first) :] for way in ways)
                paths.extend(p for p in found if p not in paths and len(p) <= len(path) + 32)
    return paths


def _with_value(variable: nnx.Variable, value: Any) -> nnx.Variable:
    variable.set_raw_value(value)  # Raw, since a hook could change the bits.
    return variable


def _unboxed(box: AxisMetadata) -> Any:
    """A Linen box's value. ``unbox`` would also apply a sharding constraint to it."""
    return jax.tree.leaves(box, lambda x: x is not box)[0]
