"""How a layer comes to use its adapters, fake quantization, or a quantized or sparse product.

An adapter is a side branch, ``x @ a @ b``, which is cheap and keeps updates that are far smaller
than the weight. Flax's own layers have hooks that take it. The methods of any other layer run
through ``intercept``, which finds their products with the weight. Code outside the layer that reads
the weight gets it with the adapter added in.

A fake-quantized weight has no side branch. Every read folds its adapter in and then rounds the sum,
as an export does.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from jaxrefit.core.dtypes import Shape
from jaxrefit.core.errors import InputError
from jaxrefit.infra.compressed import CompressedWeight, ComputedWeight, Weight
from jaxrefit.infra.intercept import Dot, View, dot_subscripts, intercept
from jaxrefit.infra.layers import (
    Layer,
    has_several_weights,
    rounding_name,
    runs_flax_code,
    weight_names,
)
from jaxrefit.infra.lora.adapter import Adapter
from jaxrefit.infra.mirror import call_through
from jaxrefit.infra.placement import Placement
from jaxrefit.infra.rounding import Rounding
from jaxrefit.infra.surgery import (
    Mixin,
    Site,
    change_class,
    holders,
    instance_methods,
    plain_class,
    with_mixin,
    without_mixin,
)

# What the adapted weight has in common with the stored one, beside its shape and dtype.
_PLACEMENT = ("sharding", "devices", "device", "nbytes", "is_deleted", "is_fully_addressable")


class _Forward(Mixin):
    """``_adapter_names`` pairs each adapted weight's attribute with that of its adapter."""

    _mixin_prefix = "LoRA"
    _mixin_depth = 1
    _adapter_names: ClassVar[tuple[tuple[str, str], ...]] = ()


def adapters_of(module: nnx.Module) -> dict[str, Adapter]:
    """The adapters of a layer, by the attribute of their weight."""
    names = _adapter_names(module)
    in_order = [*weight_names(module), *names]
    return {weight: vars(module)[names[weight]] for weight in in_order if weight in names}


def attach(layer: Layer, adapter: Adapter) -> None:
    module, names = layer.module, _adapter_names(layer.module)
    name = f"{layer.attribute}_lora" if has_several_weights(module) else "lora"
    if (
        layer.attribute in names
        or hasattr(module, name)
        or hasattr(module, f"{layer.attribute}_lora_a")
    ):
        raise InputError(
            f"{layer.site.name}: expected a layer without an adapter, found one that has `{name}` "
            "or Qwix's already. Call fold_lora first, or choose only other layers."
        )
    setattr(module, name, adapter)
    update_class(module, names | {layer.attribute: name})


def detach(layer: Layer) -> None:
    names = _adapter_names(layer.module)
    delattr(layer.module, names.pop(layer.attribute))
    update_class(layer.module, names)


def set_dot_general(layer: Layer, dot_general: Callable[..., jax.Array]) -> None:
    """Makes a layer that is not Flax's multiply by its weight with ``dot_general``."""
    name = _dot_name(layer.attribute)
    if hasattr(layer.module, name):
        delattr(layer.module, name)  # Flax remembers whether an attribute holds arrays.
    setattr(layer.module, name, dot_general)
    update_class(layer.module)


def set_roundings(model: nnx.Module, roundings: Sequence[tuple[Layer, Rounding | None]]) -> None:
    """Gives each weight its fake quantization, or none, in every layer that shares it."""
    held = holders(model)
    for layer, rounding in roundings:
        for site, attribute in held[id(layer.weight)]:
            name = rounding_name(attribute)
            if name in vars(site.module):
                delattr(site.module, name)
                update_class(site.module)
            if rounding is not None:
                _check_roundable(layer, site, attribute)
                setattr(site.module, name, rounding)
                update_class(site.module)


def _check_roundable(layer: Layer, holder: Site, attribute: str) -> None:
    module = holder.module
    if isinstance(module, nnx.List | nnx.Dict) or vars(module)[attribute] is not layer.weight:
        raise InputError(
            f"{layer.name}: a container at {holder.name} shares this weight, and would read it "
            "unrounded. Let it hold the layer instead, or leave the layer out of the pattern."
        )
    if hasattr(module, f"{attribute}_lora_a"):
        raise InputError(
            f"{layer.name}: expected jaxrefit's adapter or none, found Qwix's, which cannot be "
            "rounded together with the weight. Use apply_lora_to_layers."
        )


def update_class(module: nnx.Module, adapter_names: Mapping[str, str] | None = None) -> None:
    """Gives a layer the mixin that its adapters and weights now call for, if any."""
    names = _adapter_names(module) if adapter_names is None else adapter_names
    with_products = {
        name
        for name in weight_names(module)
        if _dot_name(name) in vars(module) or _has_product(vars(module).get(name))
    }
    rounded = tuple(name for name in sorted(vars(module)) if rounding_name(name) in vars(module))
    has_branches = bool(set(names) - set(rounded))
    pairs = tuple(sorted(names.items()))
    cls = without_mixin(type(module), _Forward)
    if with_products or (has_branches and not runs_flax_code(module)):
        weights = tuple(sorted({*names, *with_products, *rounded}))
        cls = with_mixin(cls, _intercepting(plain_class(cls), weights, pairs, rounded))
    elif rounded:
        cls = with_mixin(cls, _rounding(pairs, rounded))
    elif names:
        cls = with_mixin(cls, _AdaptedEmbed if isinstance(module, nnx.Embed) else _AdaptedLinear)
    change_class(module, cls)


def _adapter_names(module: nnx.Module) -> dict[str, str]:
    return dict(module._adapter_names) if isinstance(module, _Forward) else {}


def _dot_name(weight: str) -> str:
    return f"{weight}_dot_general"


def _has_product(weight: object) -> bool:
    return isinstance(weight, CompressedWeight) and weight.has_product


@jax.tree_util.register_pytree_node_class  # Jitted functions, such as `jnp.dot`, take only pytrees.
class AdaptedWeight(ComputedWeight):
    """A weight that is read with its adapter added in. Writes go to ``base``, the stored one."""

    base: Weight
    adapter: Adapter
    dropout: bool
    was_read: bool

    def __init__(self, base: Weight, adapter: Adapter, dropout: bool) -> None:
        vars(self).update(base=base, adapter=adapter, dropout=dropout, was_read=False)

    @property
    def dtype(self) -> np.dtype:
        return self.base.dtype

    @property
    def shape(self) -> Shape:
        return self.base.shape

    def get_value(self) -> jax.Array:
        vars(self)["was_read"] = True
        return self.adapter.folded(self.base, frozen=True, dropout=self.dropout)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("base", "adapter"):
            raise AttributeError(name)
        is_array_method = hasattr(jax.Array, name) and name not in _PLACEMENT
        return getattr(self.get_value() if is_array_method else self.base, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "value":
            self._check_write()
        setattr(self.base, name, value)

    def __setitem__(self, index: Any, value: Any) -> None:
        self._check_write()
        self.base[index] = value

    def _check_write(self) -> None:
        """``kernel[...] *= 2`` would store the adapter in the weight, and so count it twice."""
        if self.was_read and self.adapter.has_effect():
            raise InputError(
                "An adapted weight is read with its adapter added in, so it cannot be changed in "
                "place. Change the stored weight in nnx.state(layer), and then call nnx.update."
            )

    def tree_flatten(self) -> tuple[tuple[Weight, Adapter], bool]:
        return (self.base, self.adapter), self.dropout

    @classmethod
    def tree_unflatten(cls, dropout: bool, children: Sequence[Any]) -> "AdaptedWeight":
        return cls(children[0], children[1], dropout)


def _adapted_attribute(name: str, dropout: bool = False) -> property:
    """Code that reads the weight sees the adapter. Flax's state reads ``vars``, and does not."""

    def read(layer: Any) -> Weight | AdaptedWeight:
        base, adapter = vars(layer)[name], adapters_of(layer)[name]
        return base if adapter.settings.lookup_only else AdaptedWeight(base, adapter, dropout)

    def write(layer: Any, value: Weight | AdaptedWeight) -> None:
        is_own = isinstance(value, AdaptedWeight) and value.adapter is adapters_of(layer)[name]
        vars(layer)[name] = value.base if is_own else value  # type: ignore[union-attr]

    return property(read, write)


@jax.tree_util.register_pytree_node_class
class RoundedWeight(AdaptedWeight):
    """A weight that is read as its quantized form will be, with its adapter if it has one."""

    rounding: Rounding

    def __init__(self, base: Weight, adapter: Adapter | None, rounding: Rounding) -> None:
        vars(self).update(base=base, adapter=adapter, rounding=rounding, was_read=False)

    def get_value(self) -> jax.Array:
        vars(self)["was_read"] = True
        if self.adapter is None:
            return self.rounding.rounded(self.base.get_value())
        return self.rounding.rounded(self.adapter.folded(self.base, frozen=True, dropout=True))

    def _check_write(self) -> None:
        if self.was_read:
            raise InputError(
                "A fake-quantized weight is read rounded, so it cannot be changed in place. "
                "Change the stored weight in nnx.state(layer), and then call nnx.update."
            )

    def tree_flatten(self) -> Any:
        return (self.base, self.adapter, self.rounding), None

    @classmethod
    def tree_unflatten(cls, _: Any, children: Sequence[Any]) -> "RoundedWeight":
        return cls(*children)


def _rounded_weight(layer: nnx.Module, name: str) -> RoundedWeight:
    adapter = adapters_of(layer).get(name)
    if adapter is not None and adapter.settings.lookup_only:
        raise InputError(
            f"{type(layer).__name__}.{name}: its adapter came from PEFT and changes only the "
            "lookup, so it cannot be rounded into the table. Load it with tied_head= set."
        )
    return RoundedWeight(vars(layer)[name], adapter, vars(layer)[rounding_name(name)])


def _rounded_attribute(name: str) -> property:
    def write(layer: Any, value: Weight | RoundedWeight) -> None:
        vars(layer)[name] = value.base if isinstance(value, RoundedWeight) else value

    return property(functools.partial(_rounded_weight, name=name), write)


@functools.cache
def _rounding(
    adapter_names: tuple[tuple[str, str], ...], rounded: tuple[str, ...]
) -> type[_Forward]:
    """A mixin under which a layer's own code runs, and reads these weights rounded."""

    class FakeQuantized(_Forward):
        _mixin_prefix = "FakeQuantized"
        _adapter_names = adapter_names

    for name in rounded:
        setattr(FakeQuantized, name, _rounded_attribute(name))
    return FakeQuantized


class _AdaptedLinear(_Forward):
    _adapter_names = (("kernel", "lora"),)
    kernel = _adapted_attribute("kernel")

    def __call__(self: Any, *args: Any, **kwargs: Any) -> jax.Array:
        # The branch goes in through the layer's own hook, and so after its casts, before its bias.
        def einsum_op(equation: str, x: jax.Array, kernel: jax.Array, **options: Any) -> jax.Array:
            y = _base_product(
                self, lambda x, w: self.einsum_op(equation, x, w, **options), x, kernel
            )
            return self.lora.add_to_product(y, x, kernel, equation, self.precision)

        def dot_general(x: jax.Array, kernel: jax.Array, numbers: Any, **options: Any) -> jax.Array:
            make = getattr(self, "dot_general_cls", None)
            dot = make() if make else self.dot_general or lax.dot_general
            y = _base_product(self, lambda x, w: dot(x, w, numbers, **options), x, kernel)
            equation = "{},{}->{}".format(*dot_subscripts(x.ndim, kernel.ndim, numbers))
            return self.lora.add_to_product(y, x, kernel, equation, self.precision)

        base = _frozen_base(self, "kernel", "bias")
        vars(base).update(einsum_op=einsum_op, dot_general=dot_general, dot_general_cls=None)
        return base(*args, **kwargs)


class _AdaptedEmbed(_Forward):
    _adapter_names = (("embedding", "lora"),)
    embedding = _adapted_attribute("embedding")
    lora: Adapter

    def __call__(self, inputs: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
        base = _frozen_base(self, "embedding")
        return self.lora.add_to_lookup(base(inputs, *args, **kwargs), inputs, base.embedding[...])

    def attend(self, query: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
        base = _frozen_base(self, "embedding")
        y = base.attend(query, *args, **kwargs)
        if self.lora.settings.lookup_only:
            return y
        return self.lora.add_to_product(y, query, base.embedding[...], "...d,vd->...v", None)


def _frozen_base(layer: Any, *weights: str) -> Any:
    """A throwaway layer of the original class, through whose weights no gradient passes."""
    base: Any = object.__new__(plain_class(type(layer)))
    vars(base).update(vars(layer))
    for name in weights:
        if (weight := vars(layer)[name]) is not None:
            vars(base)[name] = nnx.Variable(lax.stop_gradient(jnp.asarray(weight[...])))
    return base


def _base_product(
    layer: Any, product: Callable[..., jax.Array], x: jax.Array, kernel: jax.Array
) -> jax.Array:
    """Expands a compressed kernel again in the backward pass, instead of saving it whole."""
    stored = vars(layer)["kernel"]
    if not isinstance(stored, CompressedWeight):
        return product(x, kernel)

    def expanding(x: jax.Array) -> jax.Array:
        return product(x, lax.stop_gradient(stored[...]).astype(kernel.dtype))

    return jax.checkpoint(expanding)(x)


@functools.cache
def _intercepting(
    base: type,
    weights: tuple[str, ...],
    adapter_names: tuple[tuple[str, str], ...],
    rounded: tuple[str, ...],
) -> type[_Forward]:
    """A mixin under which each public method of ``base`` has its uses of ``weights`` replaced."""

    class Intercepting(_Forward):
        _mixin_prefix = "LoRA" if adapter_names else "Intercepted"
        _adapter_names = adapter_names

    def intercepted(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function, updated=())
        def method(self: nnx.Module, /, *args: Any, **kwargs: Any) -> Any:
            return _call_intercepted(self, weights, function, args, kwargs)

        return method

    for name in instance_methods(base):
        setattr(Intercepting, name, intercepted(getattr(base, name)))
    for name, _ in adapter_names:
        # A layer with no methods only holds weights for its parent, so a read is its forward pass.
        setattr(Intercepting, name, _adapted_attribute(name, dropout=not instance_methods(base)))
    for name in rounded:
        setattr(Intercepting, name, _rounded_attribute(name))
    return Intercepting


def _call_intercepted(
    layer: nnx.Module, weights: Sequence[str], function: Callable[..., Any], *arguments: Any
) -> Any:
    values: dict[str, jax.Array] = {}

    def transform(body: Callable[[], Any]) -> Callable[[], Any]:
        def with_weights(*arrays: jax.Array) -> Any:
            values.update(zip(weights, arrays, strict=True))
            return body()

        return lambda: intercept(with_weights, [_WeightUses(layer, name) for name in weights])

    def as_plain_layer(twin: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        stored = {name: vars(twin)[name] for name in weights}
        variables = {name: _holding(stored[name], values[name]) for name in weights}
        change_class(twin, plain_class(type(twin)))
        vars(twin).update(variables)
        result = function(twin, *args, **kwargs)
        for name, variable in variables.items():
            if vars(twin).get(name) is not variable or variable.get_raw_value() is not values[name]:
                raise InputError(
                    f"{type(twin).__name__}.{name}: a method of the layer assigned to it, which it "
                    "cannot do after this surgery. Change the weight first, or with nnx.update."
                )
        vars(twin).update(stored)
        return result

    return call_through(transform, as_plain_layer, layer, *arguments)


def _holding(weight: Weight, value: jax.Array) -> nnx.Variable:
    """A variable like ``weight``, less its hooks, which have already seen ``value``."""
    if isinstance(weight, CompressedWeight):
        return weight.as_variable(value)
    return (
        Placement.of(weight).derive(weight.shape, range(weight.ndim)).variable(type(weight), value)
    )


class _WeightUses:
    """What takes the place of each use of one weight, during one call of its layer."""

    def __init__(self, layer: nnx.Module, name: str) -> None:
        self._name = f"{plain_class(type(layer)).__name__}.{name}"
        self._weight: Any = vars(layer)[name]
        self._adapter = adapters_of(layer).get(name)
        if rounding_name(name) in vars(layer):
            self._weight = _rounded_weight(layer, name)
            self._adapter = None  # It is in the weight already.
        self._dot_general = vars(layer).get(_dot_name(name))
        self.value = self._read()

    def _read(self) -> jax.Array:
        value = jnp.asarray(self._weight[...])
        return value if self._adapter is None else lax.stop_gradient(value)

    def _fits_branch(self, view: View) -> bool:
        """False if the layer took a part of the input axes, or still has the axes for ``scan``."""
        assert self._adapter is not None
        roles, shape = self._adapter.roles, self.value.shape
        return len(roles) == len(shape) and all(
            role != "i" or taken == range(length)
            for role, taken, length in zip(roles, view.part, shape, strict=True)
        )

    def product(self, x: jax.Array, view: View, dot: Dot) -> jax.Array | None:
        adapter = self._adapter
        if adapter is not None and not self._fits_branch(view):
            return None
        y, scaled = None, x if view.factor is None else x * view.factor
        if isinstance(self._weight, CompressedWeight) and view.is_whole and not self._dot_general:
            frozen = self._weight if adapter is None else lax.stop_gradient(self._weight)
            y = frozen.product(scaled, dot.equation, dot.result) if frozen.has_product else None
        if y is None and adapter is not None and isinstance(self._weight, CompressedWeight):
            # The backward pass expands the weight again, instead of saving it whole.
            y = jax.checkpoint(lambda x: dot(x, view.of(self._read()), self._dot_general))(x)
        elif y is None:
            y = dot(x, view.of(self.value), self._dot_general)
        if adapter is None or adapter.settings.lookup_only:
            return y
        part = None if view.is_whole else view.part
        return adapter.add_to_product(y, scaled, self.value, dot.equation, dot.precision, part)

    def lookup(
        self, tokens: jax.Array, view: View, gather: Callable[[jax.Array], jax.Array]
    ) -> jax.Array | None:
        if self._adapter is None or self._adapter.roles != "io" or self._dot_general:
            return None
        return self._adapter.add_to_lookup(gather(view.of(self.value)), tokens, self.value)

    @functools.cached_property
    def whole(self) -> jax.Array:
        if self._dot_general is not None:
            raise InputError(
                f"{self._name}: expected to find the layer's product with this weight, but it goes "
                "into other code, such as a kernel or a shard_map, so the product cannot be "
                "quantized. Leave the layer out of the pattern."
            )
        if self._adapter is None:
            return self.value
        if self._adapter.settings.lookup_only:
            raise InputError(
                f"{self._name}: its adapter came from PEFT and changes only the lookup, but this "
                "use of the table cannot be told from a tied head. Load it with tied_head= set."
            )
        return self._adapter.folded(self._weight, frozen=True, dropout=True)
