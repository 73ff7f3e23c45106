"""The layer types that surgeries know: where their weights are, and what the axes mean."""

import dataclasses
import logging
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxrefit.arrays.flax_compat import AS_GRAPH
from jaxrefit.core.dtypes import Shape
from jaxrefit.core.errors import InputError, check_flag, shown
from jaxrefit.core.progress import progress
from jaxrefit.infra.compressed import CompressedWeight, Weight, placement_of
from jaxrefit.infra.placement import Placement, move_stack
from jaxrefit.infra.surgery import (
    M,
    Pattern,
    Site,
    compile_patterns,
    plain_class,
    replace_everywhere,
    select,
    sites,
)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Kind:
    """What is known of one weight of a class. The fields are as in ``register_layer``."""

    roles: Callable[[Any], str]
    shape: Callable[[Any], Shape] | None = None
    embedding: bool = False


def einsum_roles(equation: str) -> str:
    """The letters of ``register_layer`` for the second operand of an einsum."""
    inputs, kernel, outputs = re.split(",|->", equation.replace(" ", ""))
    if "." in kernel:
        return ""
    return "".join("o" if c not in inputs else "b" if c in outputs else "i" for c in kernel)


def _general_roles(layer: nnx.LinearGeneral) -> str:
    counts = map(len, (layer.batch_axis, layer.in_features, layer.out_features))
    return "".join(role * count for role, count in zip("bio", counts, strict=True))


def _general_shape(layer: nnx.LinearGeneral) -> Shape:
    return (*layer.batch_axis.values(), *layer.in_features, *layer.out_features)


_FLAX_KINDS: dict[type, dict[str, _Kind]] = {
    nnx.Linear: {"kernel": _Kind(lambda _: "io", lambda m: (m.in_features, m.out_features))},
    nnx.LinearGeneral: {"kernel": _Kind(_general_roles, _general_shape)},
    nnx.Einsum: {"kernel": _Kind(lambda m: m.einsum_str, lambda m: m.kernel_shape)},
    nnx.Embed: {"embedding": _Kind(lambda _: "io", lambda m: (m.num_embeddings, m.features), True)},
}
_kinds = dict(_FLAX_KINDS)


def register_layer(
    cls: type[M],
    /,
    *,
    axes: str | Callable[[M], str],
    weight: str = "kernel",
    shape: Callable[[M], Sequence[int]] | None = None,
    embedding: bool = False,
) -> None:
    """Lets LoRA, quantization and sparsity take a weight of ``cls``, and of its subclasses.

    Call it once for each weight of the class. A second call for the same weight replaces the
    first. Nothing about the class is changed.

    >>> class Experts(nnx.Module):
    ...     def __init__(self):
    ...         self.up = nnx.Param(jnp.ones((8, 64, 256)))
    ...         self.down = nnx.Param(jnp.ones((8, 256, 64)))
    >>> register_layer(Experts, weight="up", axes="bio")
    >>> register_layer(Experts, weight="down", axes="etf,efd->etd")

    Args:
        cls: The layer's class.
        axes: A letter for each axis of the weight: ``i`` is summed over with the input, ``o`` is
            an output feature, and ``b`` counts separate matrices, such as experts. An einsum
            whose second operand is the weight works too, and so does a function from the layer
            to either. Axes that were added for ``scan`` are left out.
        weight: The attribute that holds the weight's variable.
        shape: A function from the layer to the shape of its weight, less the axes for ``scan``.
            It tells where those are. Without it they are taken to lead, unless the variable has
            the metadata ``param_scan_axis``.
        embedding: Whether the weight is a table (vocabulary, features) in which tokens are looked
            up. Like an ``nnx.Embed``, it is then chosen only by a pattern.
    """
    if not (isinstance(cls, type) and issubclass(cls, nnx.Module)) or cls in _FLAX_KINDS:
        raise InputError(
            f"register_layer: expected a module class that is not built in, found {cls!r}."
        )
    if not isinstance(weight, str):
        raise InputError(f"weight: expected the name of an attribute, found {shown(weight)}.")
    if shape is not None and not callable(shape):
        raise InputError(f"shape: expected a function of the layer, found {shown(shape)}.")
    embedding = check_flag("embedding", embedding)
    if not callable(axes):
        check_roles("axes", axes, embedding)
    kind = _Kind(axes if callable(axes) else lambda _: axes, shape, embedding)  # type: ignore[arg-type]
    _kinds.setdefault(cls, {})[weight] = kind


@dataclass(frozen=True)
class Layer:
    """One weight of a layer of a known type.

    Attributes:
        site: The layer.
        attribute: The name of the weight in it.
        roles: The letters of ``register_layer``.
        is_embedding: Whether tokens are looked up in the weight.
        stack_axis: Where the axes for ``scan`` begin, if there are any. They are adjacent.
    """

    site: Site
    attribute: str
    roles: str
    is_embedding: bool = False
    stack_axis: int = 0

    @staticmethod
    def at(site: Site, attribute: str) -> "Layer":
        kind = _kinds_of(site.module).get(attribute) or _kind_from_einsum(site, attribute)
        roles = check_roles(site.name, kind.roles(site.module), kind.embedding)
        layer = Layer(site, attribute, roles, kind.embedding)
        _check_weight(layer.name, vars(site.module).get(attribute))
        declared = tuple(kind.shape(site.module)) if kind.shape else None
        return dataclasses.replace(layer, stack_axis=_find_stack(layer, declared))

    @property
    def module(self) -> Any:
        return self.site.module

    @property
    def name(self) -> str:
        """The weight's path."""
        return f"{self.site.name}.{self.attribute}" if self.site.paths[0] else self.attribute

    @property
    def weight(self) -> Weight:
        return vars(self.module)[self.attribute]

    @property
    def stack_axes(self) -> range:
        """The axes that ``scan`` or ``vmap`` will remove."""
        return range(self.stack_axis, self.stack_axis + self.weight.ndim - len(self.roles))

    @property
    def stack(self) -> Shape:
        return tuple(self.weight.shape[axis] for axis in self.stack_axes)

    def axes(self, role: str) -> list[int]:
        """The weight's axes with that role, as negative numbers."""
        ndim, stacked = self.weight.ndim, self.stack_axes
        own = [axis - ndim for axis in range(ndim) if axis not in stacked]
        return [axis for axis, letter in zip(own, self.roles, strict=True) if letter == role]

    def size(self, role: str) -> int:
        """The product of the lengths of the axes with that role."""
        return math.prod(self.weight.shape[axis] for axis in self.axes(role))

    @property
    def main_axis(self) -> int:
        """The longest contracted axis. For an embedding, the one that a tied head contracts."""
        axes = self.axes("o" if self.is_embedding else "i")
        return max(reversed(axes), key=lambda axis: self.weight.shape[axis])

    def place_like_weight(self, axes: Sequence[int | None], sizes: Sequence[int]) -> Placement:
        """The placement of a new array, which is stacked where the weight is.

        ``axes`` names the weight's axes that it has besides. Each None is a new axis, whose length
        is the next of ``sizes``.
        """
        if self.stack_axis > len(axes):
            raise InputError(
                f"{self.name}: its layers are stacked on axis {self.stack_axis}, but the new "
                f"arrays have only {len(axes)} axes of their own. Stack them on axis 0 or 1."
            )
        follows = [*axes[: self.stack_axis], *self.stack_axes, *axes[self.stack_axis :]]
        base, new = placement_of(self.weight), iter(sizes)
        return base.derive(
            tuple(next(new) if n is None else base.shape[n] for n in follows), follows
        )

    def stack_first(self, x: Any) -> Any:
        """An array that is stacked where the weight is, with the axes for ``scan`` in front."""
        return move_stack(x, len(self.stack), self.stack_axis, 0)

    def restacked(self, x: Any, shape: Shape) -> Any:
        """The inverse of ``stack_first``, which also gives the other axes those of ``shape``."""
        own = (n for axis, n in enumerate(shape) if axis not in self.stack_axes)
        return move_stack(x.reshape(*self.stack, *own), len(self.stack), 0, self.stack_axis)

    def dense_variable(self, action: str) -> nnx.Variable:
        if isinstance(self.weight, CompressedWeight):
            raise InputError(
                f"{self.name}: expected a plain weight to {action}, found one that is already "
                f"{self.weight.format}. Leave it out of the pattern, or make it plain first."
            )
        if rounding_name(self.attribute) in vars(self.module):
            raise InputError(
                f"{self.name}: expected a plain weight to {action}, found a fake-quantized one. "
                "Leave it out of the pattern, or first call fake_quantize_layers with method=None."
            )
        return self.weight


def rounding_name(weight: str) -> str:
    """The attribute in which a layer holds the fake quantization of a weight."""
    return f"{weight}_rounding"


def runs_flax_code(module: nnx.Module) -> bool:
    """Whether a layer is one of Flax's, with no method replaced, so that its hooks can be used."""
    cls = plain_class(type(module))
    return any(
        issubclass(cls, flax)
        and _kinds_of(module) is kinds
        and all(getattr(cls, m, None) is getattr(flax, m, None) for m in ("__call__", "attend"))
        for flax, kinds in _FLAX_KINDS.items()
    )


def weight_names(module: nnx.Module) -> list[str]:
    """The registered weights that a layer has, in the order in which they were registered."""
    names = list(_kinds_of(module))
    # A layer that has none of them is reported by `Layer.at`.
    return [name for name in names if vars(module).get(name) is not None] or names[:1]


def has_several_weights(module: nnx.Module) -> bool:
    return len(_kinds_of(module)) > 1


def is_embedding(module: nnx.Module, attribute: str) -> bool:
    return _kinds_of(module)[attribute].embedding


def known_weights(model: nnx.Module) -> list[tuple[Site, str]]:
    return [(site, name) for site in sites(model) for name in weight_names(site.module)]


def select_weights(
    weights: Sequence[tuple[Site, str]], pattern: Pattern, argument: str
) -> list[tuple[Site, str]]:
    """Where a layer has several weights, a pattern can also match the path of one of them."""
    candidates = []
    for site, name in weights:
        own = [(*path, name) for path in site.paths] if has_several_weights(site.module) else []
        candidates.append(Site([*site.paths, *own], (site, name)))
    return [candidate.module for candidate in select(candidates, pattern, argument)]


def choose_layers(model: nnx.Module, pattern: Pattern | None, argument: str) -> list[Layer]:
    """The known weights that ``pattern`` matches. None takes them all, but for embeddings."""
    everything = sites(model)
    known = [(site, name) for site in everything for name in weight_names(site.module)]
    if pattern is None:
        chosen = [(site, name) for site, name in known if not is_embedding(site.module, name)]
    else:
        for expression in compile_patterns(pattern, argument):
            try:
                select_weights(known, expression, argument)
            except InputError:
                if unknown := _unknown_layers(everything, [expression]):
                    raise InputError(
                        f"{argument}: '{expression.pattern}' matches only layers of an unknown "
                        f"type: {unknown}. Describe their weights with jr.register_layer. For "
                        "Tunix or MaxText, call register_layers() from jaxrefit.integrations."
                    ) from None
        chosen = select_weights(known, pattern, argument) if known else []
    if not chosen:
        raise InputError(
            f"model: expected a Linear, LinearGeneral or Einsum layer in {type(model).__name__}, "
            "found none. An Embed needs a pattern, and another type needs jr.register_layer."
        )
    check_unwrapped(model, [site for site, _ in chosen])
    patterns = compile_patterns("" if pattern is None else pattern, argument)
    if unknown := _unknown_layers(everything, patterns):
        logger.warning(
            "These layers were left as they were, since jr.register_layer has not described their "
            "types: %s",
            unknown,
        )
    return [Layer.at(site, name) for site, name in chosen]


def check_unwrapped(model: nnx.Module, chosen: Sequence[Site]) -> None:
    """Flax's ``WeightNorm`` and ``SpectralNorm`` rewrite their layer's variables at each call."""
    for _, wrapper in nnx.iter_modules(model, **AS_GRAPH):
        if isinstance(wrapper, nnx.WeightNorm | nnx.SpectralNorm):
            inside = {id(site.module) for site in sites(wrapper)}
            if site := next((site for site in chosen if id(site.module) in inside), None):
                raise InputError(
                    f"{site.name}: expected a layer whose weight is its own, found one that a "
                    f"{type(wrapper).__name__} rewrites at each call. Leave it out of the pattern."
                )


def _unknown_layers(everything: Sequence[Site], patterns: Sequence[re.Pattern[str]]) -> str:
    """Names the layers of an unknown type that hold a matrix and match a pattern."""

    def has_matching_matrix(site: Site) -> bool:
        for name, value in vars(site.module).items():
            # A scale or a bias has two axes when it is stacked.
            if type(value) is nnx.Param and name not in ("scale", "bias"):
                paths = [*site.paths, *((*path, name) for path in site.paths)]
                if getattr(value, "ndim", 0) > 1 and any(map(Site(paths, value).matches, patterns)):
                    return True
        return False

    unknown = [
        f"{site.name} ({type(site.module).__name__})"
        for site in everything
        if not _kinds_of(site.module)
        and not isinstance(site.module, CompressedWeight)
        and has_matching_matrix(site)
    ]
    return ", ".join(unknown[:5]) + (f" and {len(unknown) - 5} more" if len(unknown) > 5 else "")


def _kinds_of(module: nnx.Module) -> dict[str, _Kind]:
    return next((_kinds[cls] for cls in type(module).__mro__ if cls in _kinds), {})


def _kind_from_einsum(site: Site, attribute: str) -> _Kind:
    """Qwix adapts layers that nobody registered. Those of Tunix hold their own equation."""
    if not isinstance(getattr(site.module, "einsum_str", None), str):
        raise InputError(
            f"{site.name}: the axes of {type(site.module).__name__}.{attribute} are unknown. "
            "Describe them with jr.register_layer. For Tunix or MaxText, call register_layers() "
            "from jaxrefit.integrations."
        )
    return _Kind(lambda layer: layer.einsum_str)


def check_roles(where: str, axes: object, embedding: bool = False) -> str:
    """The letters that an ``axes`` argument means."""
    is_einsum = isinstance(axes, str) and re.fullmatch(r"[^,>]*,[^,>]*->[^,>]*", axes)
    roles = einsum_roles(str(axes)) if is_einsum else axes
    if not isinstance(roles, str) or set(roles) - set("bio") or "i" not in roles:
        raise InputError(
            f"{where}: expected a weight whose axes are named by the letters b, i and o, with at "
            f"least one that is summed over (i), found {shown(axes)}. Leave other layers out."
        )
    if embedding and roles != "io":
        raise InputError(f"{where}: expected the axes 'io' for an embedding, found {roles!r}.")
    return roles


def _check_weight(name: str, weight: Any) -> None:
    arrays = jax.tree.leaves(weight)
    if not isinstance(weight, CompressedWeight) and not (
        isinstance(weight, nnx.Variable) and arrays and arrays[0] is weight.get_raw_value()
    ):
        raise InputError(
            f"{name}: expected a variable that holds an array, found {weight!r:.80}. "
            "Leave this layer out of the pattern."
        )
    if any(isinstance(x, jax.Array) and _is_deleted(x) for x in arrays):
        raise InputError(
            f"{name}: expected a live array, found one that was donated or deleted. A "
            "surgery's result shares its input's arrays, unless it is given copy=True."
        )
    if not jnp.issubdtype(weight.dtype, jnp.floating) or 0 in weight.shape:
        raise InputError(
            f"{name}: expected floating-point elements, found {weight.dtype}"
            f"{list(weight.shape)}. Leave this layer out of the pattern."
        )


def _find_stack(layer: Layer, declared: Shape | None) -> int:
    """The first of the axes that were added for ``scan``, or 0 if there are none."""
    weight, rank = layer.weight, len(layer.roles)
    shape, count = weight.shape, weight.ndim - rank
    if count == 0:
        return 0
    stored = weight.stored if isinstance(weight, CompressedWeight) else weight
    recorded = stored.get_metadata().get("param_scan_axis")
    possible = [
        axis
        for axis in range(rank + 1 if count > 0 else 0)
        if recorded in (None, axis, axis - rank - 1)
        and declared in (None, shape[:axis] + shape[axis + count :])
    ]
    if len(possible) != 1 and 0 not in possible:
        note = "" if recorded is None else f" with param_scan_axis={recorded!r}"
        raise InputError(
            f"{layer.name}: expected the shape {declared or layer.roles} or a stack of it, found "
            f"{shape}{note}. Layers must be stacked on leading axes, or on the axis that the "
            "variable's param_scan_axis metadata names."
        )
    return possible[0]


def _is_deleted(array: jax.Array) -> bool:
    return not isinstance(array, jax.core.Tracer) and array.is_deleted()


def replace_weights(
    model: nnx.Module,
    layers: Sequence[Layer],
    convert: Callable[[Layer], Any],
    description: str,
    verbose: bool,
) -> None:
    """Replaces each weight with ``convert(layer)``. A tied one is converted only once."""
    replacements = {}
    for layer in progress(layers, description, verbose=verbose):
        if id(layer.weight) not in replacements:
            replacements[id(layer.weight)] = convert(layer)
    replace_everywhere(model, replacements)


def decompress(
    model: nnx.Module, kind: type[CompressedWeight], pattern: Pattern | None, argument: str
) -> None:
    found = [
        (site, name)
        for site, name in known_weights(model)
        if isinstance(vars(site.module).get(name), kind)
    ]
    if not found:
        raise InputError(f"model: expected a layer with a {kind.__name__}, found none.")
    chosen = found if pattern is None else select_weights(found, pattern, argument)

    def dense(layer: Layer) -> nnx.Variable:
        assert isinstance(layer.weight, CompressedWeight)
        return layer.weight.as_variable(layer.weight.get_value())

    replace_weights(model, [Layer.at(*weight) for weight in chosen], dense, "restoring", True)
