"""The name of a leaf, which is the same in a pytree, an ``nnx.State`` and a module."""

import json
import re
from collections.abc import Iterable
from numbers import Integral
from typing import Any

from jax import tree_util

from jaxrefit.core.errors import InputError

Path = tuple[str, ...]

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


def scales_name(block_size: int) -> str:
    """The last key in the path of a quantized weight's scales."""
    return f"block{block_size}_scales"


def is_quantization_state(path: Path) -> bool:
    """Told by name, so that it holds for a module, its state and a plain dict alike."""
    return bool(path and re.fullmatch(r"block\d+_scales|fp8_amax", path[-1]))


def format_path(path: Path) -> str:
    """The dotted path, with quotes around a key that would otherwise be misread.

    >>> print(format_path(("layers", "0", "q.weight")))
    layers.0."q.weight"
    """
    if not path:
        return "<root>"
    return ".".join(
        key if key and "." not in key and key.isprintable() else json.dumps(key) for key in path
    )
