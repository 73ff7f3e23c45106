"""Fake quantization: a float weight is read as its quantized form, and trains as if it were not."""

import math

import jax
import numpy as np
from flax import nnx
from jax import lax

from jaxrefit.core.dtypes import Shape
from jaxrefit.infra.compressed import Quantized, placement_of
from jaxrefit.infra.layers import Layer
from jaxrefit.infra.placement import compute, is_abstract, move_stack, put, sharding_of
from jaxrefit.infra.quantizers import Quantizer, Scales, for_method

HELD = ("held_block_scales", "held_global_scales")  # The attributes that hold `Scales`.


class Rounding(nnx.Module):
    """How one weight is rounded. It lies beside that weight, which keeps its path.

    If it follows a checkpoint, it holds that checkpoint's scales. The quantizer then sees the
    weight in ``matrices_shape``, and the scales have those axes too. Otherwise it has no state, and
    the quantizer sees the weight's own axes.
    """

    def __init__(self, layer: Layer, quantizer: Quantizer, held: Scales | None = None) -> None:
        self._quantizer = quantizer
        self._roles = layer.roles
        self._stack_axis = layer.stack_axis
        for name, scales in zip(HELD, held or (None, None), strict=True):
            if scales is not None:
                setattr(self, name, _held_variable(layer, scales))

    @staticmethod
    def of_method(layer: Layer, method: str, block_size: int) -> "Rounding":
        """The rounding that ``QuantizedWeight`` does with these arguments."""
        ndim = layer.weight.ndim
        own = [axis - ndim for axis in range(ndim) if axis not in layer.stack_axes]
        axis = own.index(layer.main_axis) - len(own)
        matrix_axes = tuple(n - len(own) for n, role in enumerate(layer.roles) if role != "b")
        return Rounding(layer, for_method(method, axis, block_size, matrix_axes))

    def rounded(self, weight: jax.Array) -> jax.Array:
        held = [vars(self)[name].get_value() for name in HELD if name in vars(self)]
        return compute(
            _straight_through,
            [weight, *held],
            sharding_of(weight),
            quantizer=self._quantizer,
            roles=self._roles,
            stack_axis=self._stack_axis,
        )


def matrices_shape(layer: Layer) -> Shape:
    """(*stack, *batch, outputs, inputs): several output or input axes count as one."""
    batch = [layer.weight.shape[axis] for axis in layer.axes("b")]
    return (*layer.stack, *batch, layer.size("o"), layer.size("i"))


def _straight_through(
    weight: jax.Array, *held: jax.Array, quantizer: Quantizer, roles: str, stack_axis: int
) -> jax.Array:
    count = weight.ndim - len(roles)
    fixed = lax.stop_gradient(weight)
    values = move_stack(fixed, count, stack_axis, 0)
    if held:
        order = [*range(count)]
        for role in "boi":
            order += [count + n for n, letter in enumerate(roles) if letter == role]
        ordered = values.transpose(order)
        inputs = math.prod(ordered.shape[-roles.count("i") :])
        matrices = ordered.reshape(*ordered.shape[: count + roles.count("b")], -1, inputs)
        scales = Scales(*map(lax.stop_gradient, held))
        matrices = quantizer.dequantize(*quantizer.quantize(matrices, scales), weight.dtype)
        values = matrices.reshape(ordered.shape).transpose(np.argsort(order).tolist())
    else:
        values = quantizer.dequantize(*quantizer.quantize(values), weight.dtype)
    # What is subtracted is exactly zero, so the values keep their bits, even -0.0.
    return move_stack(values, count, 0, stack_axis) - (fixed - weight)


def _held_variable(layer: Layer, scales: np.ndarray) -> Quantized:
    """It is no ``Param``, so its layers are stacked on axis 0 wherever the weight's are."""
    outputs = layer.axes("o")[0] if layer.axes("o") else None
    follows = [*layer.stack_axes, *layer.axes("b"), outputs, layer.axes("i")[0]]
    place = placement_of(layer.weight).derive(scales.shape, follows)
    if "param_scan_axis" in place.metadata:
        place = place._replace(metadata={**place.metadata, "param_scan_axis": 0})
    if is_abstract(layer.weight):
        shape = jax.ShapeDtypeStruct(scales.shape, scales.dtype, sharding=place.sharding)
        return place.variable(Quantized, shape)
    return place.variable(Quantized, put(scales, place.sharding))
