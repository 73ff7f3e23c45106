"""Weights that are stored in 8 or 4 bits. docs/format.md gives the layout."""

import enum
import math
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxrefit.core.dtypes import Shape
from jaxrefit.core.errors import InputError, check_choice, check_count, check_flag
from jaxrefit.core.paths import scales_name
from jaxrefit.infra import elements
from jaxrefit.infra.compressed import (
    GLOBAL_SCALE,
    CompressedWeight,
    ComputedWeight,
    Quantized,
    QuantizedParam,
    resized,
)
from jaxrefit.infra.forward import set_roundings
from jaxrefit.infra.layers import Layer, choose_layers, decompress, replace_weights
from jaxrefit.infra.placement import Placement, compute, has_values
from jaxrefit.infra.quantizers import METHODS, Quantizer, Scales, for_method
from jaxrefit.infra.surgery import M, Pattern, operate


class QuantizationMethod(enum.StrEnum):
    """How ``quantize_linear_layers`` codes a weight. The plain strings work too."""

    NONE = "none"
    INT8 = "int8"
    INT4 = "int4"
    NF4 = "nf4"
    FP8 = "fp8"
    MXFP4 = "mxfp4"
    MXFP8 = "mxfp8"
    NVFP4 = "nvfp4"


class _Unset(int):
    """A default that can be told from the same number given by a caller."""


# The default of `block_size`. It stands for the method's own, which for most methods is this.
OWN_BLOCK_SIZE: int = _Unset(256)


def _quantize(weight: jax.Array, *, quantizer: Quantizer, axis: int) -> tuple[jax.Array, ...]:
    """The stored arrays: the codes, the blocks' scales and perhaps the global scale."""
    codes, scales = quantizer.quantize(weight)
    if elements.is_nibble(quantizer.element):
        codes = elements.pack(codes, axis)
    return codes, *jax.tree.leaves(scales)


def _dequantize(
    codes: jax.Array,
    *scales: jax.Array,
    method: str,
    axis: int,
    block: int,
    size: int,
    dtype: np.dtype,
) -> jax.Array:
    quantizer = for_method(method, axis, block)
    if elements.is_nibble(quantizer.element):
        codes = elements.unpack(codes, axis, size)
    return quantizer.dequantize(codes, Scales(*scales), dtype)


def _array_names(method: str, block: int) -> list[str]:
    names = [f"{method}_codes", scales_name(block)]
    return [*names, GLOBAL_SCALE] if method == "nvfp4" else names


class QuantizedWeight(CompressedWeight):
    """Codes and scales in the place of a weight.

    Their attributes are named for the method and the block size, as in ``kernel.nf4_codes`` and
    ``kernel.block64_scales``. Shapes and dtypes alone would not tell int8 from fp8, and a server
    or a checkpoint would take one for the other.
    """

    def __init__(self, layer: Layer, method: str, block_size: int) -> None:
        dense = layer.dense_variable("quantize")
        axis = layer.main_axis
        self.method = method
        self._block = min(block_size, dense.shape[axis])
        quantizer = for_method(method, axis, self._block, (*layer.axes("i"), *layer.axes("o")))
        arrays, places = _quantize_placed(
            layer.name, dense.get_value(), Placement.of(dense), quantizer, axis
        )
        super().__init__(dense, axis, layer.stack_axis, places[0])
        kind = QuantizedParam if layer.stack_axis else Quantized
        names = _array_names(method, self._block)
        for name, array, place in zip(names, arrays, places, strict=True):
            setattr(self, name, place.variable(kind, array))

    @property
    def format(self) -> str:
        return self.method

    @property
    def stored(self) -> nnx.Variable:
        return getattr(self, f"{self.method}_codes")

    def get_value(self) -> jax.Array:
        return compute(
            _dequantize,
            [getattr(self, name).get_value() for name in _array_names(self.method, self._block)],
            self.placement.sharding,
            method=self.method,
            axis=self._axis,
            block=self._block,
            size=self._length,
            dtype=self.dtype,
        )


@jax.tree_util.register_pytree_with_keys_class
class QuantizedArray(ComputedWeight):
    """The same for a leaf of a plain tree. Its codes and scales have the same names and bits."""

    def __init__(self, arrays: tuple[Any, ...], options: tuple[tuple[str, Any], ...]) -> None:
        self._arrays = arrays
        self._options = dict(options)

    @staticmethod
    def of(
        name: str, array: Any, method: str, axis: int, block_size: int, matrix_axes: tuple[int, ...]
    ) -> "QuantizedArray":
        size = array.shape[axis]
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        block = min(block_size, size)
        quantizer = for_method(method, axis, block, matrix_axes)
        arrays, _ = _quantize_placed(name, array, Placement.of(array), quantizer, axis)
        options = {"method": method, "axis": axis, "block": block, "size": size, "dtype": dtype}
        return QuantizedArray(arrays, tuple(options.items()))

    @property
    def codes(self) -> Any:
        return self._arrays[0]

    @property
    def scales(self) -> Any:
        return self._arrays[1]

    @property
    def shape(self) -> Shape:
        return resized(self.codes.shape, self._options["axis"], self._options["size"])

    @property
    def dtype(self) -> np.dtype:
        return self._options["dtype"]

    def get_value(self) -> jax.Array:
        sharding = Placement.of(self.codes).derive(self.shape, range(self.ndim)).sharding
        return compute(_dequantize, self._arrays, sharding, **self._options)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[tuple[str, Any], ...]]:
        names = _array_names(self._options["method"], self._options["block"])
        keys = map(jax.tree_util.GetAttrKey, names)
        return list(zip(keys, self._arrays, strict=True)), tuple(self._options.items())

    @classmethod
    def tree_unflatten(cls, options: Any, children: Any) -> "QuantizedArray":
        return cls(tuple(children), options)

    def __repr__(self) -> str:
        return f"QuantizedArray({self._options['method']}, codes={self.codes!r})"


def _quantize_placed(
    name: str, array: Any, place: Placement, quantizer: Quantizer, axis: int
) -> tuple[tuple[jax.Array, ...], list[Placement]]:
    """The stored arrays of a weight that lies at ``place``, and the placement of each."""
    axes = range(-array.ndim, 0)
    per_byte = 2 if elements.is_nibble(quantizer.element) else 1
    places = [
        place.derive(resized(array.shape, axis, math.ceil(array.shape[axis] / per_byte)), axes),
        place.derive(quantizer.scales_shape(array.shape), axes),
    ]
    if quantizer.rule == "nvfp4":
        follows = [None if n in quantizer.matrix_axes else n for n in axes]
        shape = tuple(1 if n is None else array.shape[n] for n in follows)
        places.append(place.derive(shape, follows))
    shardings = tuple(place.sharding for place in places)
    arrays = compute(_quantize, [array], shardings, quantizer=quantizer, axis=axis)
    check_finite(name, quantizer, arrays[1])
    return arrays, places


def check_finite(name: str, quantizer: Quantizer, scales: jax.Array) -> None:
    if has_values(scales) and not compute(_all_finite, [scales], None, quantizer=quantizer):
        raise InputError(
            f"{name}: expected finite weights to quantize, found NaN or infinity. "
            "Repair the layer, or leave it out of quantization_pattern."
        )


def quantize_linear_layers(
    model: M,
    /,
    *,
    method: QuantizationMethod | str | None = QuantizationMethod.INT8,
    block_size: int = OWN_BLOCK_SIZE,
    quantization_pattern: Pattern | None = None,
    verbose: bool = True,
    copy: bool = False,
) -> M:
    """Returns a model whose chosen layers store their weights in 8 or 4 bits.

    The layers compute as before, on weights that they dequantize as they run. A tied weight is
    quantized for all its uses.

    >>> layer = nnx.Linear(64, 32, rngs=nnx.Rngs(0))
    >>> quantize_linear_layers(layer, method="nf4", block_size=16).kernel.nf4_codes.shape
    (32, 32)

    Args:
        model: It is left unchanged.
        method: ``"int8"``, ``"int4"``, ``"nf4"``, ``"fp8"``, ``"mxfp4"``, ``"mxfp8"`` or
            ``"nvfp4"``. None or ``"none"`` changes nothing.
        block_size: How many weights along the contracted axis share a scale. It need not divide
            that axis. If it is not given, it is 32 for the MX formats, 16 for NVFP4 and else 256.
        quantization_pattern: Chooses layers by path. None takes every linear layer.
        verbose: Allows a progress bar.
        copy: Also copies the untouched arrays, so that donating the result spares ``model``.
    """
    verbose = check_flag("verbose", verbose)
    method, block_size = check_quantization(method, block_size)
    with operate(model, copy=copy) as result:
        if method != QuantizationMethod.NONE:
            layers = choose_layers(result, quantization_pattern, "quantization_pattern")
            set_roundings(result, [(layer, None) for layer in layers])
            replace_weights(
                result,
                layers,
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
    if block_size is OWN_BLOCK_SIZE and method != "none":
        return str(method), METHODS[str(method)].block_size
    return str(method), check_count("block_size", block_size, 1)


def _all_finite(scales: jax.Array, *, quantizer: Quantizer) -> jax.Array:
    return (abs(quantizer.scale_values(scales)) < np.inf).all()
