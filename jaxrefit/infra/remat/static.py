"""Finding the parameters that a JAX transform must not trace."""

import enum
import inspect
import re
import types
import typing
from collections.abc import Callable
from typing import Any

from flax import nnx

from jaxrefit.core.errors import InputError

_FLAG_NAMES = re.compile(r"deterministic|decode|mode|train|training|(is|output|return|use)_\w+")
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def extract_static_parameters(module: Any) -> dict[str, tuple[int, ...]]:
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


def method_names(cls: type) -> list[str]:
    """``__call__`` and the public methods of a class, less those that every NNX module has."""
    names = {
        name
        for base in cls.__mro__
        if base not in nnx.Module.__mro__
        for name in vars(base)
        if name == "__call__" or not name.startswith("_")
    }
    found = {name: inspect.getattr_static(cls, name) for name in sorted(names)}
    return [
        name
        for name, value in found.items()
        if callable(value) and inspect.isfunction(inspect.unwrap(value))
    ]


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
