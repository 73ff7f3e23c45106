"""Layers whose weights are stored quantized."""

import math

import jax
import numpy as np
from flax import nnx

from jaxrefit.core.errors import InputError, check_choice, check_count
from jaxrefit.core.paths import scales_name
from jaxrefit.infra.compress import decompress, replace_weights
from jaxrefit.infra.compressed import CompressedWeight, resized
from jaxrefit.infra.kinds import Layer, choose_layers
from jaxrefit.infra.placement import Placement, compute, has_values
from jaxrefit.infra.quantization import blocks
from jaxrefit.infra.quantization.blocks import QuantizationMethod
from jaxrefit.infra.surgery import M, Pattern, operate


class Quantized(nnx.Variable):
    """The codes or the scales of a quantized weight. It is not a ``Param``, so it never trains."""


class QuantizedWeight(CompressedWeight):
    """Codes and scales in the place of a weight.

    Their attributes are named for the method and the block size, as in ``kernel.nf4_codes`` and
    ``kernel.block64_scales``. Shapes and dtypes alone would not tell int8 from fp8, and a server
    or a checkpoint would take one for the other.
    """

    def __init__(self, layer: Layer, method: str, block_size: int) -> None:
        dense, axis = layer.dense_variable("quantize"), layer.main_axis
        size, place = dense.shape[axis], Placement.of(dense)
        self.method, self._block = method, min(block_size, size)
        codes_at, scales_at = (
            place.derive(resized(dense.shape, axis, math.ceil(size / per)), range(dense.ndim))
            for per in (blocks.codes_per_byte(method), self._block)
        )
        super().__init__(dense, axis, codes_at)
        codes, scales = compute(
            blocks.quantize,
            [dense.get_value()],
            (codes_at.sharding, scales_at.sharding),
            method=method,
            axis=axis,
            block=self._block,
        )
        if has_values(scales) and not compute(_all_finite, [scales], None):
            raise InputError(
                f"{layer.name}: expected finite weights to quantize, found NaN or infinity. "
                "Repair the layer, or leave it out of quantization_pattern."
            )
        setattr(self, f"{method}_codes", codes_at.variable(Quantized, codes))
        setattr(self, scales_name(self._block), scales_at.variable(Quantized, scales))

    @property
    def format(self) -> str:
        return self.method

    @property
    def stored(self) -> nnx.Variable:
        return getattr(self, f"{self.method}_codes")

    def get_value(self) -> jax.Array:
        scales = getattr(self, scales_name(self._block))
        return compute(
            blocks.dequantize,
            [self.stored.get_value(), scales.get_value()],
            self.placement.sharding,
            method=self.method,
            axis=self._axis,
            block=self._block,
            size=self._length,
            dtype=self.dtype,
        )


def quantize_linear_layers(
    model: M,
    /,
    *,
    method: QuantizationMethod | str | None = QuantizationMethod.INT8,
    block_size: int = 256,
    quantization_pattern: Pattern | None = None,
    verbose: bool = True,
    copy: bool = False,
) -> M:
    """Returns a model whose chosen layers store their weights in 8 or 4 bits.

    The layers compute as before, on weights that they dequantize as they run. A tied weight is
    quantized for all its uses.

    >>> layer = nnx.Linear(128, 32, rngs=nnx.Rngs(0))
    >>> quantize_linear_layers(layer, method="nf4", block_size=64).kernel.nf4_codes.shape
    (64, 32)

    Args:
        model: It is left unchanged.
        method: ``"int8"``, ``"int4"``, ``"nf4"`` or ``"fp8"``. None or ``"none"`` changes nothing.
        block_size: How many weights along the contracted axis share a scale. It need not divide
            that axis.
        quantization_pattern: Chooses layers by path. None takes every linear layer.
        verbose: Allows a progress bar.
        copy: Also copies the untouched arrays, so that donating the result spares ``model``.
    """
    method, block_size = check_quantization(method, block_size)
    with operate(model, copy=copy) as result:
        if method != QuantizationMethod.NONE:
            replace_weights(
                result,
                choose_layers(result, quantization_pattern, "quantization_pattern"),
                lambda layer: QuantizedWeight(layer, method, block_size),
                "quantizing",
                verbose,
            )
    return result


def dequantize_linear_layers(
    model: M, /, *, quantization_pattern: Pattern | None = None, copy: bool = False
) -> M:
    """Returns a model in which the quantized layers, or the chosen ones, are plain again.

    Their weights are the dequantized ones, in the dtype they had. Adapters stay.

    Args:
        model: It is left unchanged.
        quantization_pattern: Chooses among the quantized layers by path. None takes them all.
        copy: Also copies the untouched arrays, so that donating the result spares ``model``.
    """
    with operate(model, copy=copy) as result:
        decompress(result, QuantizedWeight, quantization_pattern, "quantization_pattern")
    return result


def check_quantization(method: object, block_size: object) -> tuple[str, int]:
    method = "none" if method is None else method
    check_choice("method", method, [member.value for member in QuantizationMethod])
    return str(method), check_count("block_size", block_size, 1)


def _all_finite(scales: jax.Array) -> jax.Array:
    return (abs(scales) < np.inf).all()
