"""Surgeries that give the layers of an existing model a quantized product."""

from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from jaxrefit.core.errors import InputError, check_choice, check_count
from jaxrefit.infra.compressed import placement_of
from jaxrefit.infra.kinds import Layer, choose_layers
from jaxrefit.infra.placement import compute, is_abstract, sharding_of
from jaxrefit.infra.quantization.dot import Mode, QuantizedDot, get_dot_general_by_bits, rounded
from jaxrefit.infra.quantization.fp8 import Fp8Dot
from jaxrefit.infra.quantization.overwrite import OverWriteWithGradient
from jaxrefit.infra.surgery import M, Pattern, holders, operate, replace_everywhere

_MAX_HISTORY = 2**16


class EinsumOp(nnx.Module):
    """``jnp.einsum``, on another ``dot_general``."""

    def __init__(self, dot_general: Any) -> None:
        self.dot_general = dot_general

    def __call__(self, *operands: Any, **options: Any) -> jax.Array:
        # jnp.einsum caches by the identity of this function, and a module's state can change.
        def dot_general(*args: Any, **kwargs: Any) -> jax.Array:
            return self.dot_general(*args, **kwargs)

        is_static = isinstance(self.dot_general, QuantizedDot)
        dot = self.dot_general if is_static else dot_general
        return jnp.einsum(*operands, _dot_general=dot, **options)


def apply_quantized_dot_general(
    model: M,
    /,
    *,
    bits: int | None,
    mode: Mode = "train",
    pattern: Pattern | None = None,
    copy: bool = False,
) -> M:
    """Returns a model whose chosen layers use the product of ``get_dot_general_by_bits``.

    Args:
        model: It is left unchanged. It may have had this surgery before, in another mode.
        bits: From 2 to 8. None changes nothing.
        mode: ``"train"`` or ``"serve"``. ``"convert"`` serves too, and also rounds the weights to
            the values that serving uses, in their own dtype.
        pattern: Chooses layers by path. None takes every linear layer.
        copy: Also copies the untouched arrays, so that donating the result spares ``model``.
    """
    check_choice("mode", mode, get_args(Mode))
    dot = get_dot_general_by_bits(bits, "serve" if mode == "convert" else mode).get("dot_general")
    with operate(model, copy=copy) as result:
        if dot is not None:
            layers = choose_layers(result, pattern, "pattern")
            for layer in layers:
                _install(layer, dot)
            if mode == "convert":
                _round_weights(result, layers, dot.bits)
    return result


def apply_fp8_dot_general(
    model: M, /, *, history: int = 16, pattern: Pattern | None = None, copy: bool = False
) -> M:
    """Returns a model whose chosen layers multiply in fp8, with delayed scaling.

    Each gains an ``OverWriteWithGradient`` variable, so train it with an optimizer that is wrapped
    in ``overwrite_with_gradient``.

    Args:
        model: It is left unchanged.
        history: A scale covers the largest magnitude of this many steps.
        pattern: Chooses layers by path. None takes every linear layer.
        copy: Also copies the untouched arrays, so that donating the result spares ``model``.
    """
    history = check_count("history", history, 1, _MAX_HISTORY)
    with operate(model, copy=copy) as result:
        for layer in choose_layers(result, pattern, "pattern"):
            shape = (*layer.stack, 3, history + 1)
            place = placement_of(layer.weight).derive(shape, [*range(len(layer.stack)), None, None])
            abstract = is_abstract(layer.weight)
            state = compute(
                jnp.zeros, [], place.sharding, abstract=abstract, shape=shape, dtype=np.float32
            )
            _install(layer, Fp8Dot(place.variable(OverWriteWithGradient, state)))
    return result


def _install(layer: Layer, dot: Any) -> None:
    module = layer.module
    if layer.is_embedding or not layer.is_flax:
        raise InputError(
            f"{layer.site.name}: expected a layer that runs the code of Flax's Linear, "
            f"LinearGeneral or Einsum, found {type(module).__name__}. Leave it out of the pattern, "
            "and have it call the function from get_dot_general_by_bits itself."
        )
    name = "einsum_op" if isinstance(module, nnx.Einsum) else "dot_general"
    old = getattr(module, "dot_general_cls", None) or getattr(module, name)
    ours = isinstance(old, QuantizedDot | Fp8Dot | EinsumOp)
    if not ours and old not in (None, lax.dot_general, jnp.einsum):
        raise InputError(
            f"{layer.site.name}: expected the ordinary {name}, found {old!r:.80}, which this "
            "would drop. Leave the layer out of the pattern."
        )
    delattr(module, name)  # Flax remembers whether an attribute holds arrays.
    setattr(module, name, EinsumOp(dot) if name == "einsum_op" else dot)


def _round_weights(model: nnx.Module, layers: list[Layer], bits: int) -> None:
    held, replacements = holders(model), {}
    axes = {id(layer.module): tuple(layer.axes("i")) for layer in layers}
    for layer in layers:
        weight = layer.dense_variable("convert")
        for site, name in held[id(weight)]:
            if axes.get(id(site.module)) != axes[id(layer.module)]:
                raise InputError(
                    f"{layer.name}: converting it would also change its other use, {site.name}."
                    f"{name}. Use mode='serve' for this layer, which gives the same results."
                )
        value = weight.get_value()
        value = compute(
            rounded, [value], sharding_of(value), axes=axes[id(layer.module)], bits=bits
        )
        replacements[id(weight)] = weight.copy(value)
    replace_everywhere(model, replacements)
