"""Subclasses that add behaviour to a layer's class, and leave that class as it was.

A changed layer keeps its attributes, so its weights keep their paths and ``isinstance`` holds.
"""

import functools
import types
from typing import Any, ClassVar

_RECIPE = "_jaxrefit_recipe"


class Mixin:
    """Overrides methods of a layer, and reaches the layer's own through ``super()``.

    Attributes:
        _mixin_prefix: Goes before the class's name.
        _mixin_depth: A mixin wraps those of a greater depth, whichever came first.
            Remat has the default, and so wraps an adapter, which has 1.
    """

    _mixin_prefix: ClassVar[str]
    _mixin_depth: ClassVar[int] = 0


def plain_class(cls: type) -> type:
    """The class that ``cls`` was derived from here, or else ``cls``."""
    return vars(cls).get(_RECIPE, (cls, ()))[0]


def mixins_of(cls: type) -> tuple[type[Mixin], ...]:
    return vars(cls).get(_RECIPE, (cls, ()))[1]


def with_mixin(cls: type, mixin: type[Mixin]) -> Any:
    """A subclass with ``mixin`` too. Equal arguments give the same class, so jit's cache holds."""
    mixins: list[Any] = sorted((mixin, *mixins_of(cls)), key=lambda other: other._mixin_depth)
    return _derive(plain_class(cls), tuple(mixins))


def without_mixin(cls: type, kind: type[Mixin]) -> Any:
    """``cls`` less its mixins of that kind."""
    kept: list[Any] = [mixin for mixin in mixins_of(cls) if not issubclass(mixin, kind)]
    return _derive(plain_class(cls), tuple(kept))


def change_class(layer: object, cls: type) -> None:
    object.__setattr__(layer, "__class__", cls)  # Flax would record it as an attribute.


@functools.cache
def _derive(base: type, mixins: Any) -> type:
    if not mixins:
        return base
    name = "".join(mixin._mixin_prefix for mixin in mixins) + base.__name__
    body = {_RECIPE: (base, mixins), "__module__": base.__module__, "__doc__": base.__doc__}
    # Flax does not inherit this setting.
    options = {} if getattr(base, "_pytree__is_pytree", True) else {"pytree": False}
    # Python changes an object's class only to one whose first base has the same layout.
    first = types.new_class(base.__name__, (base,), options)
    return types.new_class(name, (first, *mixins, base), options, lambda space: space.update(body))
