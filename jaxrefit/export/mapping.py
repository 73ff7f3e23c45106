"""Transforms that chain, cast and rename leaves, and check the result against a server."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.typing import DTypeLike

from jaxrefit.arrays.weights import clone_modules, flatten
from jaxrefit.checkpoint.hf_names import can_cast
from jaxrefit.core.errors import InputError, MismatchError
from jaxrefit.core.patterns import Pattern, Patterns, chosen, patterns_of
from jaxrefit.core.schema import LeafInfo, Schema
from jaxrefit.export.names import Named
from jaxrefit.sync.narrowing import Narrowing

Transform = Callable[[Any], Any]

_ADVICE = (
    "Map each leaf before conform: rename it, to None if the server has no use for it, "
    "and transpose or reshape it."
)
_EQUINOX = "For an Equinox module, pass eqx.filter(model, eqx.is_array)."


def chain(*transforms: Transform) -> Transform:
    """Applies the transforms from left to right. Any jittable function of the weights is one.

    >>> chain(rename({"a": "b"}), tie("c", to="b"))({"a": 1})
    {'b': 1, 'c': 1}
    """
    if not transforms or not all(map(callable, transforms)):
        raise InputError(f"chain: expected one or more functions, found {transforms!r:.200}.")

    def transform(weights: Any) -> Any:
        for step in transforms:
            weights = step(weights)
        return weights

    return transform


def cast(dtype: DTypeLike | Mapping[str, DTypeLike | None]) -> Transform:
    """Narrows floating leaves as a Publisher's ``dtype`` does, but at any point of a chain.

    It never widens, and leaves quantization state alone. ``dtype`` may map patterns to dtypes.

    >>> import numpy as np
    >>> cast("bfloat16")({"w": np.ones(2, np.float32)})["w"].dtype
    dtype(bfloat16)
    """
    if dtype is None:
        raise InputError("dtype: expected a floating type, such as 'bfloat16', found None.")
    narrow = Narrowing(dtype)

    def transform(weights: Any) -> Any:
        flat = flatten(clone_modules(weights))
        dtypes = narrow.dtypes(flat.paths, [getattr(leaf, "dtype", None) for leaf in flat.leaves])
        return flat.rebuild(list(map(converted, flat.leaves, dtypes)))

    return transform


def rename(rules: Mapping[str, str | None]) -> Transform:
    """Renames each leaf by the first rule that matches it. Other leaves keep their names.

    Each ``*`` of the new name takes the text of the same star in the old, and None drops the leaf.

    >>> rename({"*.kernel": "model.*.weight", "step": None})({"up": {"kernel": 1}, "step": 2})
    {'model': {'up': {'weight': 1}}}
    """
    if not isinstance(rules, Mapping) or not rules:
        raise InputError(f"rename: expected a mapping of old names to new, found {rules!r:.80}.")
    olds = [Pattern(old, "rename") for old in rules]
    news = [None if rules[old.text] is None else old.twin(rules[old.text]) for old in olds]

    def transform(weights: Any) -> Any:
        named = Named(weights, "rename")
        renamed, names = [], list(named.leaves)
        for old, new in zip(olds, news, strict=True):
            left = {n: stars for n, stars in old.find(names).items() if n in named.leaves}
            if not left:
                raise InputError(
                    f"rename: earlier rules take all that {old.text!r} matches. Move it up."
                )
            for name, stars in left.items():
                leaf = named.leaves.pop(name)
                if new is not None:
                    renamed.append((new.fill(stars), leaf))
        for name, leaf in renamed:
            named.add(name, leaf)
        return named.tree()

    return transform


def tie(name: str, *, to: str) -> Transform:
    """Adds the leaf ``name`` with the value of ``to``, for a server whose head is separate."""
    source = Pattern(to, "tie")
    target = source.twin(name)

    def transform(weights: Any) -> Any:
        named = Named(weights, "tie")
        for found, stars in source.find(named.leaves).items():
            named.add(target.fill(stars), named.leaves[found])
        return named.tree()

    return transform


def apply(pattern: Patterns, function: Callable[[jax.Array], jax.Array]) -> Transform:
    """Replaces each matching leaf by ``function(leaf)``, which must be jittable."""
    if not callable(function):
        raise InputError(f"apply: expected a function of one array, found {function!r:.80}.")
    return each_leaf("apply", pattern, lambda leaf, label: function(leaf))


def conform(server: Any) -> Transform:
    """Ends a chain: returns the server's own kind of tree, with its ties and its float dtypes.

    A leaf that only one side has, or of another shape, is an error that names it.

    >>> import numpy as np
    >>> server = {"up.weight": jax.ShapeDtypeStruct((2,), np.float16)}
    >>> conform(server)({"up": {"weight": np.ones(2, np.float32)}})
    {'up.weight': array([1., 1.], dtype=float16)}

    Args:
        server: Its weights, which may be abstract: a module, a state, a pytree, or what
            ``jr.checkpoint.list_hf`` returns. Only their shapes and dtypes are kept.
    """
    flat = flatten(clone_modules(server))
    for leaf, (path, *_) in zip(flat.leaves, flat.paths, strict=True):
        if not hasattr(leaf, "dtype"):
            raise InputError(
                f"conform: expected the server's arrays or their shapes, found {leaf!r:.80}"
                f"{' at ' + '.'.join(path) if path else ''}. "
                f"For a Hugging Face directory, pass jr.checkpoint.list_hf(directory). {_EQUINOX}"
            )
    wanted = [
        ([".".join(path) for path in paths], jax.ShapeDtypeStruct(leaf.shape, leaf.dtype))
        for leaf, paths in zip(flat.leaves, flat.paths, strict=True)
    ]
    template = flat.rebuild([leaf for _, leaf in wanted])
    expected = schema_of(wanted)

    def transform(weights: Any) -> Any:
        given = Named(weights, "conform").leaves
        leaves: dict[str, Any] = {}
        for names, like in wanted:
            present = [name for name in names if name in given]
            if not present:
                continue  # The match below reports it, together with any other difference.
            leaf = given[present[0]]
            if any(given[name] is not leaf for name in present):
                raise MismatchError(
                    f"conform: {' and '.join(names)} are tied in the server, but separate "
                    "in the given weights. Rename one of them to None."
                )
            castable = hasattr(leaf, "dtype") and can_cast(leaf.dtype, like.dtype)
            leaves[present[0]] = converted(leaf, like.dtype) if castable else leaf
        used = {id(given[name]) for name in leaves}  # A tied leaf's other names are no loss.
        extra = {name: leaf for name, leaf in given.items() if id(leaf) not in used}
        found = schema_of([([name], leaf) for name, leaf in (leaves | extra).items()])
        expected.match(found, "the server", _ADVICE)
        return flatten(clone_modules(template)).rebuild(list(leaves.values()))

    return transform


def each_leaf(where: str, pattern: Patterns, change: Callable[[Any, str], Any]) -> Transform:
    """The transform that calls ``change(leaf, label)``. The label begins that leaf's errors."""
    patterns = patterns_of(pattern, where)

    def transform(weights: Any) -> Any:
        named = Named(weights, where)
        results: dict[int, tuple[Any, Any]] = {}  # So that tied leaves stay one array.
        for name in chosen(patterns, named.leaves):
            leaf = named.leaves[name]
            if id(leaf) not in results:
                results[id(leaf)] = leaf, change(leaf, label(where, name, leaf))
            named.leaves[name] = results[id(leaf)][1]
        return named.tree()

    return transform


def label(where: str, name: str, leaf: Any) -> str:
    """The start of an error about a leaf, which must be an array."""
    if not hasattr(leaf, "shape"):
        raise _not_an_array(f"{where}: {name}", leaf)
    return f"{where}: {name} of shape {tuple(leaf.shape)}"


def schema_of(leaves: list[tuple[list[str], Any]]) -> Schema:
    """The schema of leaves that are known by their dotted names alone."""
    rows = []
    for names, leaf in leaves:
        if not hasattr(leaf, "dtype"):
            raise _not_an_array(names[0], leaf)
        paths = tuple(tuple(name.split(".")) for name in names)
        rows.append(LeafInfo(paths, tuple(leaf.shape), leaf.dtype))
    return Schema(tuple(rows))


def _not_an_array(where: str, leaf: Any) -> InputError:
    return InputError(f"{where}: expected an array, found {type(leaf).__name__}. {_EQUINOX}")


def converted(leaf: Any, dtype: Any) -> Any:
    if dtype is None or dtype == leaf.dtype:
        return leaf
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.update(dtype=dtype)
    # Without the barrier, XLA may hand the next transform the values from before the cast.
    narrow = leaf.astype(dtype)
    return jax.lax.optimization_barrier(narrow) if isinstance(leaf, jax.core.Tracer) else narrow
