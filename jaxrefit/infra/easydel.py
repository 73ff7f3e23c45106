"""Small helpers that keep the names and the meaning that they have in EasyDeL."""

import dataclasses
import enum
import inspect
import math
import re
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jaxrefit.arrays.sharding import mesh_axes
from jaxrefit.core.errors import InputError, check_flag
from jaxrefit.infra.surgery import method_names


class ModuleCaches(nnx.Cache):
    """A table that a module derives from its configuration, such as rotary frequencies.

    Like any ``nnx.Cache`` it is not trained, digested or published. Having its own type, it can be
    filtered apart from a key-value cache: ``nnx.state(model, ModuleCaches)``.
    """


T = TypeVar("T")


def add_start_docstrings(*docstr: str) -> Callable[[T], T]:
    """A decorator that puts these strings, joined as they are, before a docstring.

    >>> @add_start_docstrings("Shared. ")
    ... def step():
    ...     "Its own."
    >>> step.__doc__
    'Shared. Its own.'
    """
    for text in docstr:
        if not isinstance(text, str):
            raise InputError(
                f"docstr: expected strings, found {type(text).__name__}. "
                'Write @add_start_docstrings("...").'
            )

    def decorate(target: T) -> T:
        target.__doc__ = "".join(docstr) + (target.__doc__ or "")
        return target

    return decorate


def canonicalize_dtype(
    *args: ArrayLike | None, dtype: DTypeLike | None = None, inexact: bool = True
) -> np.dtype:
    """``dtype`` if given, and otherwise the one that ``args`` promote to. ``None``s are skipped.

    With ``inexact``, integer arguments give a floating dtype, and an integer ``dtype`` is an error.

    >>> canonicalize_dtype(jnp.ones(2, jnp.bfloat16), None, 1.0)
    dtype(bfloat16)
    """
    inexact = check_flag("inexact", inexact)
    given: list[Any] = [arg for arg in args if arg is not None]
    if dtype is None and not given:
        raise InputError("canonicalize_dtype: expected an array or a dtype, found neither.")
    try:
        if dtype is None:
            given = [jnp.asarray(x) if isinstance(x, list | tuple) else x for x in given]
            dtype = jnp.result_type(*given)
            if inexact and not jnp.issubdtype(dtype, jnp.inexact):
                dtype = jnp.promote_types(jnp.float32, dtype)
        found = jnp.dtype(dtype)
    except (TypeError, ValueError) as error:
        raise InputError(f"canonicalize_dtype: found no dtype to compute in. {error}") from None
    if inexact and not jnp.issubdtype(found, jnp.inexact):
        raise InputError(
            f"dtype: expected a floating or complex dtype, found {found}. "
            "Pass inexact=False to allow it."
        )
    return found


def is_flatten(pytree: Mapping[Any, Any] | nnx.FlatState) -> bool:
    """Whether the keys are tuples, as ``flax.traverse_util.flatten_dict`` makes them.

    >>> is_flatten({("a", "b"): 1}), is_flatten({"a": {"b": 1}}), is_flatten({})
    (True, False, False)
    """
    if isinstance(pytree, nnx.FlatState):
        return True
    if not isinstance(pytree, Mapping):
        raise InputError(f"pytree: expected a mapping, found {type(pytree).__name__}.")
    return bool(pytree) and all(isinstance(key, tuple) for key in pytree)


Axes = str | tuple[str, ...] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class PartitionAxis:
    """For each axis of an activation, the mesh axes that split it.

    A mesh need not have them all, so the defaults serve any mesh that uses these names.

    Attributes:
        batch_axis: Splits the samples. Each field is a mesh axis's name, a tuple of them, or None.
        sequence_axis: Splits the positions.
        hidden_state_axis: Splits the features.
        generation_query_sequence_axis: Stands in for ``sequence_axis`` when there is one position.
    """

    batch_axis: Axes = ("fsdp", "dp")
    sequence_axis: Axes = "sp"
    hidden_state_axis: Axes = "tp"
    generation_query_sequence_axis: Axes = None

    def __post_init__(self) -> None:
        for name, axes in dataclasses.asdict(self).items():
            if isinstance(axes, list):  # As read from YAML or JSON.
                object.__setattr__(self, name, axes := tuple(axes))
            if not all(isinstance(axis, str) for axis in mesh_axes(axes)):
                raise InputError(
                    f"{name}: expected a mesh axis name, a tuple of them or None, found {axes!r}."
                )
        for sequence in (self.sequence_axis, self.generation_query_sequence_axis):
            used = [
                *mesh_axes(self.batch_axis),
                *mesh_axes(sequence),
                *mesh_axes(self.hidden_state_axis),
            ]
            if len(set(used)) < len(used):
                raise InputError(
                    f"PartitionAxis: expected each mesh axis once, found {used}. "
                    "Set one of its uses to None."
                )


def control_mlp_sharding(x: jax.Array, partition_axis: PartitionAxis) -> jax.Array:
    """Shards activations of shape (batch, sequence, hidden) or (batch, hidden).

    The mesh is that of ``jax.set_mesh``, or else that of ``x``; without one, ``x`` is returned.
    A mesh axis is left out if it is absent, Manual, or does not divide its axis of ``x``.
    A mesh that has none of the named axes is an error.
    """
    if not isinstance(partition_axis, PartitionAxis):
        raise InputError(f"partition_axis: expected a PartitionAxis, found {partition_axis!r}.")
    if getattr(x, "ndim", None) not in (2, 3):
        raise InputError(
            "x: expected shape (batch, sequence, hidden) or (batch, hidden), "
            f"found {getattr(x, 'shape', type(x).__name__)}."
        )
    wanted = [partition_axis.batch_axis, partition_axis.hidden_state_axis]
    if x.ndim == 3:
        sequence = partition_axis.sequence_axis
        wanted.insert(
            1, partition_axis.generation_query_sequence_axis if x.shape[1] == 1 else sequence
        )

    mesh = _mesh_of(x)
    if mesh.empty or mesh.are_all_axes_manual:
        return x
    named = {axis for axes in dataclasses.astuple(partition_axis) for axis in mesh_axes(axes)}
    if named and named.isdisjoint(mesh.axis_names):
        raise InputError(
            f"partition_axis: expected some of the mesh's axes {mesh.axis_names}, found "
            f"{sorted(named)}. Name them, as in PartitionAxis(batch_axis={mesh.axis_names[0]!r})."
        )
    sizes = {axis: size for axis, size in mesh.shape.items() if axis not in mesh.manual_axes}
    spec = [_dividing(mesh_axes(axes), n, sizes) for axes, n in zip(wanted, x.shape, strict=True)]

    def among(kind: tuple[str, ...]) -> NamedSharding:
        entries = (tuple(axis for axis in axes if axis in kind) or None for axes in spec)
        return NamedSharding(mesh, PartitionSpec(*entries))

    # On Explicit axes a constraint only asserts, and on Auto axes there is no resharding.
    if mesh.explicit_axes:
        x = jax.sharding.reshard(x, among(mesh.explicit_axes))
    if mesh.auto_axes:
        x = jax.lax.with_sharding_constraint(x, among(mesh.auto_axes))
    return x


def _mesh_of(x: jax.Array) -> jax.sharding.Mesh | jax.sharding.AbstractMesh:
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.empty:
        return mesh
    sharding = getattr(jax.typeof(x) if isinstance(x, jax.core.Tracer) else x, "sharding", None)
    return sharding.mesh if isinstance(sharding, NamedSharding) else mesh


def _dividing(axes: tuple[str, ...], length: int, sizes: dict[str, int]) -> list[str]:
    kept: list[str] = []
    for axis in axes:
        if axis in sizes and length % math.prod(sizes[name] for name in (*kept, axis)) == 0:
            kept.append(axis)
    return kept


_FLAG_NAMES = re.compile(r"deterministic|decode|mode|train|training|(is|output|return|use)_\w+")
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def extract_static_parameters(module: object) -> dict[str, tuple[int, ...]]:
    """Maps each function of a Python module, a class or an instance to its ``static_argnums``.

    A positional parameter is static if its annotation is a bool, a string, a ``Literal`` or an
    enum, optional or not. With no annotation its default decides, and with neither, a name such
    as ``deterministic``. Indices count ``self`` for a class, and not for an instance.

    >>> class Block:
    ...     def __call__(self, x, causal: bool, mode="train"): ...
    >>> extract_static_parameters(Block), extract_static_parameters(Block())
    ({'__call__': (2, 3)}, {'__call__': (1, 2)})
    """
    functions = _functions(module)
    if not functions:
        raise InputError(
            "module: expected a Python module, a class or an instance that defines functions, "
            f"found {module if isinstance(module, type | types.ModuleType) else type(module)!r}."
        )
    return {name: _static_indices(function) for name, function in functions.items()}


def _functions(owner: Any) -> dict[str, Callable[..., Any]]:
    if inspect.isroutine(owner):
        return {owner.__name__: owner}
    if isinstance(owner, types.ModuleType):
        return {
            name: value
            for name, value in vars(owner).items()
            if callable(value)
            and inspect.isfunction(inspect.unwrap(value))  # A jitted function counts.
            and value.__module__ == owner.__name__
        }
    cls = owner if isinstance(owner, type) else type(owner)
    return {name: getattr(owner, name) for name in method_names(cls)}


def _static_indices(function: Callable[..., Any]) -> tuple[int, ...]:
    scope = getattr(inspect.unwrap(function), "__globals__", {})
    return tuple(
        index
        for index, parameter in enumerate(inspect.signature(function).parameters.values())
        if parameter.kind in _POSITIONAL and _is_static(parameter, scope)
    )


def _is_static(parameter: inspect.Parameter, scope: dict[str, Any]) -> bool:
    if parameter.annotation is not parameter.empty:
        holder = types.SimpleNamespace(__annotations__={"value": parameter.annotation})
        try:  # One at a time, since a name imported only for type checkers spoils the others.
            hint = typing.get_type_hints(holder, scope)["value"]
        except (NameError, AttributeError, SyntaxError, TypeError):
            hint = Any
        if hint is not Any:
            return _is_flag_type(hint)
    if parameter.default is not parameter.empty and parameter.default is not None:
        return _is_flag_type(type(parameter.default))
    return bool(_FLAG_NAMES.fullmatch(parameter.name))


def _is_flag_type(hint: Any) -> bool:
    origin = typing.get_origin(hint)
    if origin in (typing.Union, types.UnionType):
        return all(_is_flag_type(x) for x in typing.get_args(hint) if x is not types.NoneType)
    if origin is not None:
        return origin is typing.Literal
    return isinstance(hint, type) and issubclass(hint, bool | str | enum.Enum)
