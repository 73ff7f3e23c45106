"""Any kind of weights as a flat list of named leaves, and back."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from flax.core.meta import AxisMetadata
from jax import tree_util

from jaxrefit.arrays.flax_compat import AS_GRAPH, Keys, walk_graph
from jaxrefit.core.errors import InputError
from jaxrefit.core.paths import Path, format_path

_ARRAYS = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)
_NOT_WEIGHTS = (nnx.RngState, nnx.Cache, nnx.Intermediate)

# Builds one node from the new leaves, which are in the order of discovery.
_Builder = Callable[[Sequence[Any]], Any]


@dataclass(frozen=True)
class Flat:
    """The leaves of some weights, sorted by path.

    Attributes:
        leaves: The values as they were found.
        paths: For each leaf, its paths. A tied leaf has several; ``nnx.state`` shows the first.
        rebuild: Puts new leaves in the same kind of tree. A module is updated in place.
        others: The values of the state that was left out.
    """

    leaves: list[Any]
    paths: list[tuple[Path, ...]]
    rebuild: Callable[[Sequence[Any]], Any]
    others: list[Any]


def flatten(weights: Any) -> Flat:
    """Flattens a pytree, an ``nnx.State`` or a module, less RNG state, caches and intermediates."""
    leaves, treedef = _flatten_plainly(weights)
    if treedef is not None:
        paths, order, inverse = _plain_structure(treedef)
        build = treedef.unflatten
        others = []
    else:
        walk = _Walk()
        build = walk.tree(weights, [()])
        paths, order, inverse = _in_order(walk.paths)
        leaves = walk.leaves
        others = walk.others

    def rebuild(new: Sequence[Any]) -> Any:
        return build([new[i] for i in inverse])

    return Flat([leaves[i] for i in order], list(paths), rebuild, others)


class _Order(NamedTuple):
    """Sorted paths, the leaf that each was found as, and the place that each leaf was sorted to."""

    paths: list[tuple[Path, ...]]
    order: list[int]
    inverse: list[int]


def _in_order(paths_by_leaf: list[tuple[Path, ...]]) -> _Order:
    for first, second in pairwise(sorted(path for paths in paths_by_leaf for path in paths)):
        if first == second:
            raise InputError(
                f"Two leaves have the path {format_path(first)}, as the keys 0 and '0' would. "
                "Rename one of them."
            )
    order = sorted(range(len(paths_by_leaf)), key=lambda i: paths_by_leaf[i][0])
    return _Order([paths_by_leaf[i] for i in order], order, np.argsort(order).tolist())


def _flatten_plainly(weights: Any) -> tuple[list[Any], Any]:
    """``jax.tree.flatten`` of arrays in plain dicts, lists and tuples. Others have no treedef."""
    with contextlib.suppress(TypeError, ValueError):  # The full walk explains what is wrong.
        leaves, treedef = jax.tree.flatten(weights, lambda x: type(x) not in (dict, list, tuple))
        one_of_each_type = {type(leaf): leaf for leaf in leaves}
        if all(isinstance(leaf, _ARRAYS) for leaf in one_of_each_type.values()):
            return leaves, treedef
    return [], None


@functools.lru_cache(maxsize=8)  # Each step brings the same tree, and naming its leaves is slow.
def _plain_structure(treedef: Any) -> _Order:
    walk = _Walk()
    walk.tree(treedef.unflatten(range(treedef.num_leaves)), [()])
    return _in_order(walk.paths)


def has_modules(weights: Any) -> bool:
    nodes = jax.tree.leaves(weights, _is_container)
    return any(isinstance(node, nnx.Module) for node in nodes)


def clone_modules(weights: Any) -> Any:
    """The same arrays, in a tree that can be rebuilt without changing the modules in this one."""
    return nnx.clone(weights, **AS_GRAPH) if has_modules(weights) else weights


def path_finder(module: nnx.Module) -> Callable[[Sequence[Any]], list[Path]]:
    """Maps the keys that ``nnx.iter_graph`` gives a node to all its paths, that one first."""
    return _path_finder(walk_graph(module)[1])


def _path_finder(duplicates: list[list[Keys]]) -> Callable[[Sequence[Any]], list[Path]]:
    shared = [[to_path(keys) for keys in paths] for paths in duplicates]
    return lambda keys: aliases(to_path(keys), shared)


class _Walk:
    """Collects leaves. ``paths`` are all the paths that lead to the node being visited."""

    def __init__(self) -> None:
        self.leaves: list[Any] = []
        self.paths: list[tuple[Path, ...]] = []
        self.others: list[Any] = []
        self._variables: dict[int, tuple[range, int]] = {}  # id -> its leaves, its path's length

    def tree(self, tree: Any, paths: list[Path]) -> _Builder:
        if isinstance(tree, jax.Array | np.ndarray):
            return self._leaf(tree, paths)
        try:
            nodes, treedef = jax.tree.flatten_with_path(tree, _is_container)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"Under {format_path(paths[0])}: expected a pytree, but {error} "
                "Give each dict keys of one type."
            ) from error
        builders = []
        for keys, node in nodes:
            path = to_path(keys)
            builders.append(self._node(node, [prefix + path for prefix in paths]))
        return lambda new: jax.tree.unflatten(treedef, [build(new) for build in builders])

    def _node(self, node: Any, paths: list[Path]) -> _Builder:
        if not _is_container(node):
            return self._leaf(node, paths)
        if isinstance(node, _NOT_WEIGHTS):
            self.others.extend(jax.tree.leaves(node))
            return lambda new: node
        if isinstance(node, nnx.Module):
            return self._module(node, paths)
        if isinstance(node, nnx.Variable):
            value = self.tree(node.get_raw_value(), paths)
            return lambda new: _with_value(node.copy(), value(new))
        boxed = self.tree(_unboxed(node), paths)
        return lambda new: node.replace_boxed(boxed(new))

    def _leaf(self, leaf: Any, paths: list[Path]) -> _Builder:
        index = len(self.leaves)
        self.leaves.append(np.asarray(leaf) if isinstance(leaf, np.generic) else leaf)
        self.paths.append(tuple(paths))
        return itemgetter(index)

    def _module(self, module: nnx.Module, paths: list[Path]) -> _Builder:
        nodes, duplicates = walk_graph(module)
        paths_of, one_of_each_type = _path_finder(duplicates), {type(x): x for _, x in nodes}
        has_bare_arrays = any(isinstance(node, _ARRAYS) for node in one_of_each_type.values())
        setters: list[_Builder] = []
        for keys, node in nodes:
            is_variable = issubclass(type(node), nnx.Variable)
            if not (is_variable or (has_bare_arrays and isinstance(node, nnx.Pytree))):
                continue
            own = [prefix + path for prefix in paths for path in paths_of(keys)]
            if is_variable:
                setters.append(self._variable(node, own))
            else:
                setters.extend(self._attribute(node, name, own) for name in vars(node))

        def build(new: Sequence[Any]) -> nnx.Module:
            for setter in setters:
                setter(new)
            return module

        return build

    def _variable(self, variable: nnx.Variable, paths: list[Path]) -> _Builder:
        """A module's variable, which is set in place."""
        if isinstance(variable, _NOT_WEIGHTS):
            return self._node(variable, paths)
        if id(variable) in self._variables:  # Another module of the same tree holds it too.
            indices, depth = self._variables[id(variable)]
            for i in indices:
                self.paths[i] += tuple(prefix + self.paths[i][0][depth:] for prefix in paths)
            return lambda new: None
        start = len(self.leaves)
        value = self.tree(variable.get_raw_value(), paths)
        self._variables[id(variable)] = range(start, len(self.leaves)), len(paths[0])
        return lambda new: _with_value(variable, value(new))

    def _attribute(self, owner: nnx.Pytree, name: str, paths: list[Path]) -> _Builder:
        """The arrays that an attribute holds outside any variable, perhaps in a tuple."""
        nodes, treedef = jax.tree.flatten_with_path(
            vars(owner)[name], lambda x: isinstance(x, nnx.Pytree | nnx.Variable)
        )
        arrays = {
            n: self._leaf(node, [prefix + to_path((name, *keys)) for prefix in paths])
            for n, (keys, node) in enumerate(nodes)
            if isinstance(node, _ARRAYS)
        }

        def build(new: Sequence[Any]) -> None:
            if arrays:
                values = [arrays[n](new) if n in arrays else x for n, (_, x) in enumerate(nodes)]
                vars(owner)[name] = jax.tree.unflatten(treedef, values)

        return build


def _is_container(node: Any) -> bool:
    return _is_container_type(type(node))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)  # Flax's own isinstance hooks are slow, and run for every leaf.
def _is_container_type(kind: type) -> bool:
    return issubclass(kind, (nnx.Module, nnx.Variable, AxisMetadata))


def aliases(path: Path, shared: list[list[Path]]) -> list[Path]:
    """Every path of a node, given its first one and the groups of paths that meet at a node."""
    paths = [path]
    for known in paths:  # The list grows as it is read, since sharing can nest.
        for first, *others in shared:
            if known[: len(first)] == first:
                # A child that points back at its parent would give endless paths.
                starts = (other for other in others if other[: len(first)] != first)
                found = (start + known[len(first) :] for start in starts)
                paths.extend(p for p in found if p not in paths and len(p) <= len(path) + 32)
    return paths


def _with_value(variable: nnx.Variable, value: Any) -> nnx.Variable:
    variable.set_raw_value(value)  # Raw, since a hook could change the bits.
    return variable


def _unboxed(box: AxisMetadata) -> Any:
    """A Linen box's value. ``unbox`` would also apply a sharding constraint to it."""
    return jax.tree.leaves(box, lambda x: x is not box)[0]


_KEY_FIELDS: dict[type, str] = {
    tree_util.DictKey: "key",
    tree_util.FlattenedIndexKey: "key",
    tree_util.SequenceKey: "idx",
    tree_util.GetAttrKey: "name",
}


def to_path(keys: Iterable[Any]) -> Path:
    """The path of JAX key entries or plain keys. ``0`` and ``"0"`` are one key."""
    path: list[str] = []
    for key in keys:
        if field := _KEY_FIELDS.get(type(key)):
            key = getattr(key, field)
        if isinstance(key, str):
            path.append(str.__str__(key))  # A string enum would otherwise print its own name.
        elif isinstance(key, Integral):
            path.append(str(int(key)))
        elif isinstance(key, tuple):  # As in the result of flax.traverse_util.flatten_dict.
            path.extend(to_path(key))
        else:
            raise InputError(
                f"Under {format_path(tuple(path))}: expected string or integer keys, "
                f"found {key!r}. Rename that key."
            )
    return tuple(path)
