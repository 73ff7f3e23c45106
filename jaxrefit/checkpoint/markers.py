"""Markers, which change where and how a leaf is stored. A plain array needs none."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any

from jaxrefit.checkpoint.arrays import ARRAYS
from jaxrefit.checkpoint.keys import path_of
from jaxrefit.core.errors import InputError, check_count, check_flag


@dataclass(frozen=True, eq=False)
class ShardedTensor:
    """An array that is stored under another key, as a slice of a stack, or with another shape.

    Attributes:
        data: The array, or in a target a ``jax.ShapeDtypeStruct``.
        key: A printed path. The default is the leaf's own.
        stack: ``(i, n)`` makes the leaf slice ``i`` of ``n`` along a new axis of the array under
            ``key``, so that unrolled and scanned layers read each other's checkpoints.
        stack_axis: That axis, in the stored array.
        allow_shape_mismatch: On load, the overlap from index 0 is copied and the rest is zero.
    """

    data: Any
    _: KW_ONLY
    key: str | None = None
    stack: tuple[int, int] | None = None
    stack_axis: int = 0
    allow_shape_mismatch: bool = False

    def __post_init__(self) -> None:
        _check(self, holds_array=True)
        check_flag(f"{_name(self)}: allow_shape_mismatch", self.allow_shape_mismatch)
        if self.stack is None:
            if not isinstance(self.stack_axis, Integral) or self.stack_axis != 0:
                raise InputError(f"{_name(self)}: stack_axis means nothing without stack=(i, n).")
            return
        if not isinstance(self.stack, tuple | list) or len(self.stack) != 2:
            raise InputError(f"{_name(self)}: stack: expected (i, n), found {self.stack!r}.")
        index, count = (check_count(f"{_name(self)}: stack", n, 0) for n in self.stack)
        if index >= count:
            raise InputError(f"{_name(self)}: stack: expected i below n, found {self.stack}.")
        rank = len(self.data.shape) + 1
        if not isinstance(self.stack_axis, Integral) or not -rank <= self.stack_axis < rank:
            raise InputError(
                f"{_name(self)}: stack_axis: expected an axis of an array that has {rank}, "
                f"found {self.stack_axis!r}."
            )


@dataclass(frozen=True, eq=False)
class ShardedTensorFactory:
    """An array that is stored as parts, at their paths below ``key``.

    Both functions run with Auto mesh axes, so they need no sharding annotations.

    Attributes:
        data: The array, or in a target a ``jax.ShapeDtypeStruct``.
        build_fn: Splits the array into a pytree of arrays. On load it runs abstractly.
        merge_fn: Joins that pytree into the array again.
        key: A printed path. The default is the leaf's own.
    """

    data: Any
    build_fn: Callable[[Any], Any]
    merge_fn: Callable[[Any], Any]
    _: KW_ONLY
    key: str | None = None

    def __post_init__(self) -> None:
        _check(self, holds_array=self.data is not None)  # load_preprocess leaves the data out.
        if not (callable(self.build_fn) and callable(self.merge_fn)):
            raise InputError(
                f"{_name(self)}: expected two functions, "
                f"found {self.build_fn!r} and {self.merge_fn!r}."
            )


@dataclass(frozen=True, eq=False)
class ShardedObject:
    """A small pytree of which each process has its own, such as a data iterator's position.

    Attributes:
        data: Plain values and this process's own arrays. They are stored in the manifest.
        key: A printed path. The default is the leaf's own.
    """

    data: Any
    _: KW_ONLY
    key: str | None = None

    def __post_init__(self) -> None:
        _check(self, holds_array=False)


@dataclass(frozen=True, eq=False)
class LocalNonpersistentObject:
    """Anything that is never stored. A load returns the target's ``obj``."""

    obj: Any

    def unwrap(self) -> Any:
        """Returns ``obj``."""
        return self.obj


MARKERS = (ShardedTensor, ShardedTensorFactory, ShardedObject, LocalNonpersistentObject)


def _name(marker: Any) -> str:
    return type(marker).__name__ + ("" if marker.key is None else f" {marker.key}")


def _check(marker: Any, *, holds_array: bool) -> None:
    if marker.key is not None:
        path_of(marker.key)
    # Flax's variables can pass for arrays in an isinstance check.
    if holds_array and (not isinstance(marker.data, ARRAYS) or hasattr(marker.data, "get_value")):
        raise InputError(
            f"{_name(marker)}: expected an array or a ShapeDtypeStruct, found "
            f"{type(marker.data).__name__}. jax.tree.map reaches the arrays inside variables."
        )
