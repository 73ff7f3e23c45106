"""Transforms that give leaves a server's shapes. They move elements, and change no bits."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxrefit.arrays.sharding import num_shards
from jaxrefit.core.dtypes import DTYPES, Shape
from jaxrefit.core.errors import InputError, check_count
from jaxrefit.core.patterns import Pattern, Patterns, patterns_of
from jaxrefit.export.mapping import Transform, each_leaf, label
from jaxrefit.export.names import Named


def unstack(prefix: str, *, axis: int = 0) -> Transform:
    """Cuts every leaf at or under ``prefix`` along ``axis``, and puts the index after the prefix.

    So with ``unstack("layers")``, ``layers.mlp.kernel`` becomes ``layers.0.mlp.kernel`` and so on.

    >>> unstack("layers")({"layers": {"w": np.array([[1, 2], [3, 4]])}})
    {'layers': {'0': {'w': array([1, 2])}, '1': {'w': array([3, 4])}}}
    """
    pattern, axis = Pattern(prefix, "unstack"), _integer("unstack: axis", axis)

    def transform(weights: Any) -> Any:
        named, layers = Named(weights, "unstack"), []
        names = list(named.leaves)
        firsts: dict[str, tuple[str, int]] = {}  # For each prefix, a leaf's name and its slices.
        for name in names:
            head = next((head for head in _prefixes(name) if pattern.match(head) is not None), None)
            if head is None:
                continue
            leaf = named.leaves.pop(name)
            where = label("unstack", name, leaf)
            at = _axis(axis, leaf, where)
            first, count = firsts.setdefault(head, (name, leaf.shape[at]))
            if not 0 < leaf.shape[at] == count:
                expected = f"{count} slices, as {first} has" if count else "some slices"
                raise InputError(
                    f"{where}: on axis {axis}, expected {expected}, found {leaf.shape[at]}. "
                    "Name the axis that is stacked, or narrow the prefix."
                )
            axis_map = [*range(at), None, *range(at, leaf.ndim - 1)]
            pieces = _moved(functools.partial(_unstacked, axis=at), [leaf], axis_map)
            layers += [(f"{head}.{n}{name[len(head) :]}", x) for n, x in enumerate(pieces)]
        if not firsts:
            raise pattern.unused(names)
        for name, leaf in layers:
            named.add(name, leaf)
        return named.tree()

    return transform


def stack(prefix: str, *, axis: int = 0) -> Transform:
    """Joins the numbered leaves under ``prefix`` along a new ``axis``: the inverse of ``unstack``.

    The numbers must run from 0 without a gap, and each must have the same leaves.

    >>> stack("layers")({"layers": [{"w": np.array([1, 2])}, {"w": np.array([3, 4])}]})
    {'layers': {'w': array([[1, 2],
           [3, 4]])}}
    """
    pattern, axis = Pattern(prefix, "stack"), _integer("stack: axis", axis)

    def transform(weights: Any) -> Any:
        named, stacked = Named(weights, "stack"), []
        names = list(named.leaves)
        counts: dict[str, int] = {}
        groups: dict[tuple[str, str], None] = {}  # The text before and after each leaf's number.
        for name in names:
            for head in _prefixes(name):
                numbered = re.fullmatch(r"\.(0|[1-9][0-9]*)(\..*)?", name[len(head) :], re.DOTALL)
                if numbered and pattern.match(head) is not None:
                    counts[head] = max(counts.get(head, 0), int(numbered[1]) + 1)
                    groups[head, numbered[2] or ""] = None
                    break
        if not groups:
            raise InputError(
                f"stack: no name is {prefix!r} followed by a number, as in '{prefix}.0.kernel'. "
                f"The names look like {names[:3]}."
            )
        for head, tail in groups:
            parts = (f"{head}.{n}{tail}" for n in range(counts[head]))
            taken = _take(named, parts, f"stack: {head}{tail}")
            stacked.append((head + tail, _stacked(taken, axis)))
        for name, leaf in stacked:
            named.add(name, leaf)
        return named.tree()

    return transform


def transpose(pattern: Patterns, axes: Sequence[int] | None = None) -> Transform:
    """Puts the axes of each matching leaf in the order ``axes``, or else swaps its last two."""
    order = None if axes is None else _integers("transpose: axes", axes)

    def change(leaf: Any, where: str) -> Any:
        wanted = (*range(leaf.ndim - 2), -1, -2) if order is None else order
        places = [_axis(axis, leaf, where) for axis in wanted]
        if sorted(places) != list(range(leaf.ndim)):
            raise InputError(f"{where}: expected each of its axes once, found {order}.")
        axis_map = [places.index(axis) for axis in range(leaf.ndim)]
        return _moved(lambda xp, x: xp.transpose(x, places), [leaf], axis_map)

    return each_leaf("transpose", pattern, change)


def reshape(pattern: Patterns, shape: Sequence[int]) -> Transform:
    """Reshapes each matching leaf, in row-major order. One length may be -1."""
    lengths = _integers("reshape: shape", shape)
    if min(lengths, default=0) < -1 or lengths.count(-1) > 1:
        raise InputError(f"reshape: shape: expected lengths and at most one -1, found {lengths}.")

    def change(leaf: Any, where: str) -> Any:
        size, known = math.prod(leaf.shape), abs(math.prod(lengths))
        new = tuple(size // max(known, 1) if n == -1 else n for n in lengths)
        if math.prod(new) != size:
            raise InputError(f"{where}: its {size} elements do not make the shape {lengths}.")
        outer = {math.prod(new[:axis]): axis for axis in range(len(new))}
        axis_map = [outer.get(math.prod(leaf.shape[:axis])) for axis in range(leaf.ndim)]
        return _moved(lambda xp, x: x.reshape(new), [leaf], axis_map)

    return each_leaf("reshape", pattern, change)


def repeat(pattern: Patterns, times: int, *, axis: int, block: int = 1) -> Transform:
    """Repeats each ``block`` of an axis, with the copies adjacent: KV heads 0, 0, 1, 1.

    For an axis of ``heads * head_dim``, the block is ``head_dim``.
    """
    times, block = check_count("repeat: times", times, 1), check_count("repeat: block", block, 1)
    axis = _integer("repeat: axis", axis)

    def change(leaf: Any, where: str) -> Any:
        at = _axis(axis, leaf, where)
        blocks = _in_blocks(leaf.shape, at, block, where)
        new = _with(leaf.shape, at, leaf.shape[at] * times)
        return _moved(lambda xp, x: xp.repeat(x.reshape(blocks), times, at).reshape(new), [leaf])

    return each_leaf("repeat", pattern, change)


def pad(pattern: Patterns, size: int, *, axis: int, block: int | None = None) -> Transform:
    """Lengthens an axis to ``size`` with trailing zeros, or else each ``block`` of that axis.

    For an axis of ``heads * head_dim``, the block is ``head_dim``. Nothing shrinks.
    """
    size, axis = check_count("pad: size", size, 1), _integer("pad: axis", axis)
    block = None if block is None else check_count("pad: block", block, 1)

    def change(leaf: Any, where: str) -> Any:
        at = _axis(axis, leaf, where)
        if block is None:
            blocks = _with(leaf.shape, at, 1, leaf.shape[at])
        else:
            blocks = _in_blocks(leaf.shape, at, block, where)
        count, length = blocks[at : at + 2]
        if length > size:
            raise InputError(f"{where}: expected a size of at least {length}, found {size}.")
        widths = [(0, size - length if n == at + 1 else 0) for n in range(len(blocks))]
        new = _with(leaf.shape, at, count * size)
        return _moved(lambda xp, x: xp.pad(x.reshape(blocks), widths).reshape(new), [leaf])

    return each_leaf("pad", pattern, change)


def fuse(parts: Sequence[str], into: str, *, axis: int, shards: int = 1) -> Transform:
    """Joins leaves along ``axis``, in the order of ``parts``, into one that is named ``into``.

    With stars, the parts whose stars have the same text make one leaf: ``fuse(["*.q", "*.k"],
    "*.qk", axis=0)`` joins ``0.q`` and ``0.k`` into ``0.qk``.

    With ``shards``, each part is cut into that many pieces and the pieces are interleaved. Each
    shard of a server that cuts the result as many ways then holds its own piece of every part.

    >>> fuse(["q", "k"], "qk", axis=0, shards=2)({"q": np.arange(4), "k": np.array([8, 9])})
    {'qk': array([0, 1, 8, 2, 3, 9])}
    """
    shards = check_count("fuse: shards", shards, 1)
    sources, axis = patterns_of(parts, "fuse"), _integer("fuse: axis", axis)
    if len({source.text for source in sources}) < max(len(sources), 2):
        raise InputError(f"fuse: expected a list of two or more different names, found {parts!r}.")
    target = [source.twin(into) for source in sources][-1]

    def transform(weights: Any) -> Any:
        named, fused = Named(weights, "fuse"), []
        groups = {stars: None for source in sources for stars in source.find(named.leaves).values()}
        for stars in groups:
            name = target.fill(stars)
            taken = _take(named, (source.fill(stars) for source in sources), f"fuse: {name}")
            fused.append((name, _fused(taken, axis, shards)))
        for name, leaf in fused:
            named.add(name, leaf)
        return named.tree()

    return transform


def split(pattern: str, into: Mapping[str, int], *, axis: int, shards: int = 1) -> Transform:
    """Cuts each matching leaf along ``axis``: the inverse of ``fuse`` with the same ``shards``.

    ``into`` has the parts' names and their whole lengths.
    """
    shards = check_count("split: shards", shards, 1)
    source, axis = Pattern(pattern, "split"), _integer("split: axis", axis)
    if not isinstance(into, Mapping) or len(into) < 2:
        raise InputError(f"split: expected two or more names with lengths, found {into!r:.80}.")
    targets = [source.twin(name) for name in into]
    lengths = [check_count(f"split: {name}", length, 1) for name, length in into.items()]
    if any(length % shards for length in lengths):
        raise InputError(f"split: expected lengths that {shards} shards divide, found {lengths}.")
    total = sum(lengths)

    def transform(weights: Any) -> Any:
        named, parts = Named(weights, "split"), []
        for name, stars in source.find(named.leaves).items():
            leaf = named.leaves.pop(name)
            where = label("split", name, leaf)
            at = _axis(axis, leaf, where)
            if leaf.shape[at] != total:
                raise InputError(f"{where}: the parts add up to {total}, not {leaf.shape[at]}.")
            cut = functools.partial(_split, lengths=lengths, axis=at, shards=shards)
            pieces = _moved(cut, [leaf])
            parts += [(target.fill(stars), x) for target, x in zip(targets, pieces, strict=True)]
        for name, leaf in parts:
            named.add(name, leaf)
        return named.tree()

    return transform


def _moved(
    move: Callable[..., Any], arrays: Sequence[Any], axis_map: Sequence[int | None] | None = None
) -> Any:
    """Calls ``move(xp, *arrays)`` without changing a bit, for arrays of any kind and on any mesh.

    ``xp`` is NumPy or ``jax.numpy``, and ``move`` returns an array or a list of them. The arrays
    share a dtype. ``axis_map`` says which axis of a result stands for each of their axes, and so
    should be sharded as that one is. By default every axis stays where it is.
    """
    dtype = arrays[0].dtype
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in arrays):
        return _result_shapes(move, arrays)
    if all(isinstance(x, np.ndarray) for x in arrays):
        return move(np, *arrays)

    def on_device(*arrays: jax.Array) -> Any:
        if not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize > 2:
            return move(jnp, *arrays)
        # XLA may widen a narrow float just to move it, which rewrites NaN payloads.
        word = DTYPES[f"uint{jax.dtypes.itemsize_bits(dtype)}"]
        words = move(jnp, *(lax.bitcast_convert_type(x, word) for x in arrays))
        return jax.tree.map(lambda x: lax.bitcast_convert_type(x, dtype), words)

    typed = [x for x in arrays if jax.typeof(x).sharding.mesh.explicit_axes]
    if not typed:
        return on_device(*arrays)
    # Explicit axes refuse to cut or join a sharded axis, so the compiler is given a goal instead.
    lead = max(typed, key=lambda x: any(jax.typeof(x).sharding.spec))
    given = jax.typeof(lead).sharding
    mesh = given.mesh if isinstance(lead, jax.core.Tracer) else lead.sharding.mesh
    goal = jax.tree.map(
        lambda x: NamedSharding(mesh, _result_spec(given, x.shape, axis_map or range(lead.ndim))),
        _result_shapes(move, arrays),
    )
    return jax.sharding.auto_axes(on_device, axes=mesh.explicit_axes, out_sharding=goal)(*arrays)


def _result_shapes(move: Callable[..., Any], arrays: Sequence[Any]) -> Any:
    # As bytes, since JAX would cut a 64-bit dtype to 32 bits.
    stand_ins = [jax.ShapeDtypeStruct(x.shape, np.uint8) for x in arrays]
    results = jax.eval_shape(lambda *xs: move(jnp, *xs), *stand_ins)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, arrays[0].dtype), results)


def _result_spec(
    given: NamedSharding, shape: Shape, axis_map: Sequence[int | None]
) -> PartitionSpec:
    """Puts each mesh axis where ``axis_map`` says, or else on any free axis that it divides."""
    spec: list[Any] = [None] * len(shape)

    def place(entry: Any, axes: Sequence[int]) -> bool:
        parts = num_shards(given, entry)
        for axis in axes:
            if spec[axis] is None and shape[axis] % parts == 0:
                spec[axis] = entry
                return True
        return False

    displaced = []
    for entry, axis in zip(given.spec, axis_map, strict=False):
        if entry and (axis is None or not place(entry, [axis])):
            displaced.append(entry)
    for entry in displaced:
        place(entry, range(len(shape)))
    return PartitionSpec(*spec)


def _unstacked(xp: Any, x: Any, axis: int) -> list[Any]:
    # A slice each, so that a program that needs one layer does not make the others.
    return [x[(*[slice(None)] * axis, n, ...)] for n in range(x.shape[axis])]


def _split(xp: Any, x: Any, lengths: Sequence[int], axis: int, shards: int) -> list[Any]:
    by_shard = x.reshape(_with(x.shape, axis, shards, x.shape[axis] // shards))
    cuts = list(itertools.accumulate(length // shards for length in lengths[:-1]))
    pieces = xp.split(by_shard, cuts, axis + 1)
    return [
        piece.reshape(_with(x.shape, axis, n)) for piece, n in zip(pieces, lengths, strict=True)
    ]


def _fused(parts: Mapping[str, Any], axis: int, shards: int) -> Any:
    first_name, first = next(iter(parts.items()))
    at = _axis(axis, first, label("fuse", first_name, first))
    expected = _with(first.shape, at, -1)
    for name, leaf in parts.items():
        where = label("fuse", name, leaf)
        if (leaf.dtype, _with(leaf.shape, _axis(axis, leaf, where), -1)) != (first.dtype, expected):
            raise InputError(
                f"{where} and dtype {leaf.dtype}: expected the dtype {first.dtype} and the shape "
                f"{expected} of {first_name}."
            )
        if leaf.shape[at] % shards:
            raise InputError(
                f"{where}: expected a length that {shards} shards divide on axis {at}."
            )
    shape = _with(first.shape, at, sum(leaf.shape[at] for leaf in parts.values()))

    def interleave(xp: Any, *arrays: Any) -> Any:
        pieces = [x.reshape(_with(x.shape, at, shards, x.shape[at] // shards)) for x in arrays]
        return xp.concatenate(pieces, at + 1).reshape(shape)

    return _moved(interleave, list(parts.values()))


def _stacked(parts: Mapping[str, Any], axis: int) -> Any:
    first_name, first = next(iter(parts.items()))
    for name, leaf in parts.items():
        where = label("stack", name, leaf)
        if (leaf.dtype, leaf.shape) != (first.dtype, first.shape):
            raise InputError(
                f"{where} and dtype {leaf.dtype}: expected the dtype {first.dtype} and the shape "
                f"{first.shape} of {first_name}."
            )
        if not -leaf.ndim - 1 <= axis <= leaf.ndim:
            raise InputError(f"{where}: one more axis cannot be axis {axis}. Name another.")
    at = axis % (first.ndim + 1)
    axis_map = [*range(at), *range(at + 1, first.ndim + 1)]
    return _moved(lambda xp, *arrays: xp.stack(arrays, at), list(parts.values()), axis_map)


def _take(named: Named, names: Iterable[str], where: str) -> dict[str, Any]:
    """Removes the leaves of these names, and returns them."""
    taken = {}
    for name in names:
        if name not in named.leaves:
            raise InputError(f"{where} needs {name}, which is absent.")
        taken[name] = named.leaves.pop(name)
    return taken


def _prefixes(name: str) -> list[str]:
    keys = name.split(".")
    return [".".join(keys[:depth]) for depth in range(1, len(keys) + 1)]


def _in_blocks(shape: Shape, axis: int, block: int, where: str) -> Shape:
    if shape[axis] % block:
        raise InputError(f"{where}: expected a block that divides {shape[axis]}, found {block}.")
    return _with(shape, axis, shape[axis] // block, block)


def _with(shape: Shape, axis: int, *lengths: int) -> Shape:
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


def _axis(axis: int, leaf: Any, where: str) -> int:
    if not -leaf.ndim <= axis < leaf.ndim:
        raise InputError(f"{where}: it has no axis {axis}. Narrow the pattern, or name another.")
    return axis % leaf.ndim


def _integer(where: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InputError(f"{where}: expected an integer, found {value!r:.80}.")
    return int(value)


def _integers(where: str, values: object) -> tuple[int, ...]:
    if not isinstance(values, list | tuple):
        raise InputError(f"{where}: expected a tuple of integers, found {values!r:.80}.")
    return tuple(_integer(where, value) for value in values)
