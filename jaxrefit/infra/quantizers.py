"""The one quantizer behind stored weights, fake quantization and every export.

A weight is cut into blocks. Each element becomes a code, and each block gets a scale. The weight
is then ``level * (scale / global_scale)``, where only NVFP4 has a global scale.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrefit.core.dtypes import DTYPES, Shape
from jaxrefit.hf.quantized import StoredWeight
from jaxrefit.infra import elements
from jaxrefit.infra.compressed import grouped, ungrouped
from jaxrefit.infra.elements import LARGEST, REACH, Element, as_float32

# How a block's scale follows from its weights:
# - largest: its largest magnitude becomes the largest level;
# - nonzero: the same, and a block of zeros has a scale of 1;
# - signed: its element of largest magnitude becomes -8, so that all sixteen levels are of use;
# - power: as largest, but rounded up to a power of two;
# - ocp: the power of two of the OCP Microscaling specification, which may clip;
# - nvfp4: as largest, but in e4m3 and relative to a global scale.
Rule = Literal["largest", "nonzero", "signed", "power", "ocp", "nvfp4"]

_E4M3 = DTYPES["float8_e4m3fn"]
_SMALLEST_E4M3 = 2.0**-9
# Weights that start as bfloat16 would often lie exactly between two levels of a scale with few
# bits, and their codes would flip from step to step. This factor of the global scale prevents that.
_OFF_GRID = math.sqrt(2)
# A held scale is given up once its block uses less than this share of the levels' range.
_LEAST_USE = 0.45
# Dequantizing to bfloat16 moves a weight by less than this share, even if it rounds twice.
_UNMOVED = 2.0**-6.5


class Scales(NamedTuple):
    """The scales of a weight, in the dtypes that they are stored in. Both have the weight's rank.

    Attributes:
        blocks: One for each block.
        matrices: NVFP4's float32 global scale, by which ``blocks`` are divided, or else None.
    """

    blocks: Any
    matrices: Any = None


@dataclass(frozen=True, kw_only=True)
class Quantizer:
    """A format, laid over the last axes of a weight.

    Attributes:
        element: The type of the codes.
        rule: How a scale is chosen.
        scale_dtype: What it is stored as. uint8 is the bits of e4m3 for NVFP4, and else of e8m0.
        block: The shape of a block on the weight's last axes. The last of an axis may be short.
        matrix_axes: The negative axes that one global scale covers.
    """

    element: Element
    rule: Rule
    scale_dtype: np.dtype
    block: Shape
    matrix_axes: tuple[int, ...] = (-2, -1)

    def scales_shape(self, shape: Shape) -> Shape:
        block = (1,) * (len(shape) - len(self.block)) + self.block
        return tuple(math.ceil(length / size) for length, size in zip(shape, block, strict=True))

    def quantize(
        self, weight: jax.Array, held: Scales | None = None, global_scale: jax.Array | None = None
    ) -> tuple[jax.Array, Scales]:
        """A uint8 code for each element, and the scales. A block that is not finite gets NaN.

        Args:
            weight: Of any float dtype.
            held: A checkpoint's scales. Each is kept for as long as its block fits it.
            global_scale: Takes the place of ``self.global_scale(weight, held)``.
        """
        if global_scale is None and self.rule == "nvfp4":
            global_scale = self.global_scale(weight, held)
        # XLA would turn a division by a constant into a product, which rounds in another way.
        held, global_scale = lax.optimization_barrier((held, global_scale))
        blocks = self._in_blocks(as_float32(weight))
        high = self._per_block(jnp.max, blocks)
        low = self._per_block(jnp.min, blocks)
        scales = self._fresh_scales(high, low, global_scale)
        if held is not None:
            old = self.scale_values(held.blocks)
            if global_scale is not None:
                old = elements.nearest_e4m3(old * (global_scale / held.matrices))
            fits = self._fits(blocks, high, low, _combined(old, global_scale))
            scales = jnp.where(fits, old, scales)
        scales = jnp.where(self._per_block(jnp.all, jnp.isfinite(blocks)), scales, jnp.nan)
        codes = self._encoded(blocks, _combined(scales, global_scale))
        return self._whole(codes, weight.shape), Scales(self._stored(scales), global_scale)

    def dequantize(self, codes: jax.Array, scales: Scales, dtype: np.dtype) -> jax.Array:
        factors = _combined(self.scale_values(scales.blocks), scales.matrices)
        levels = elements.decode(self._in_blocks(codes), self.element)
        values = self._whole(levels * self._spread(factors), codes.shape)
        largest = min(float(jnp.finfo(dtype).max), float(np.finfo(np.float32).max))
        return values.clip(-largest, largest).astype(dtype)  # A scale may have been rounded up.

    def global_scale(self, weight: jax.Array, held: Scales | None = None) -> jax.Array:
        """NVFP4's scale for each matrix. Moving it changes every block's scale, so it rarely moves.

        A fresh one is a power of two times a constant. A held one is halved until the largest
        weight fits. Either way a move shifts only the exponents of the blocks' scales, and leaves
        the codes alone.
        """
        magnitudes = abs(as_float32(weight))
        finite = jnp.where(jnp.isfinite(magnitudes), magnitudes, 0)
        largest = finite.max(self.matrix_axes, keepdims=True)
        if held is None:
            needed = largest * (_OFF_GRID / (LARGEST["e4m3"] * LARGEST["e2m1"]))
            power = elements.power_above(jnp.maximum(needed, 2.0**-100))
            return _OFF_GRID * elements.inverse(power)
        excess = largest * held.matrices / (LARGEST["e4m3"] * REACH["e2m1"][1])
        return held.matrices * elements.inverse(elements.power_above(jnp.maximum(excess, 1)))

    def _fresh_scales(
        self, high: jax.Array, low: jax.Array, global_scale: jax.Array | None
    ) -> jax.Array:
        magnitude = jnp.maximum(high, -low)
        top = LARGEST[self.element]
        if self.rule == "ocp":
            return elements.power_below(magnitude) * 2.0 ** -math.floor(math.log2(top))
        if self.rule == "power":
            return elements.power_above(jnp.maximum(magnitude / top, 2.0**-100))
        if global_scale is not None:
            scales = (magnitude / top * global_scale).clip(_SMALLEST_E4M3, LARGEST["e4m3"])
            return elements.nearest_e4m3(scales)
        if self.rule == "signed":
            scales = jnp.where(high > -low, high, low) / -8
        else:
            scales = magnitude / top
        # With 8 significant bits a scale rarely changes from one step to the next, and so its
        # block's codes stay out of a delta. They are found with the rounded scale, at no loss.
        scales = lax.reduce_precision(scales, 8, 7)
        if self.scale_dtype == np.float16:
            scales = elements.nearest_float(scales, mantissa_bits=7, smallest_step=2.0**-24)
        return jnp.where(scales == 0, 1 if self.rule == "nonzero" else 0, scales)

    def _fits(
        self, blocks: jax.Array, high: jax.Array, low: jax.Array, factors: jax.Array
    ) -> jax.Array:
        """Whether each block makes good use of these scales, or already lies on their levels."""
        bottom, top = REACH[self.element]
        ends = high / factors, low / factors  # Either may be the upper one: a scale has a sign.
        upper = jnp.maximum(*ends)
        lower = jnp.minimum(*ends)
        is_used = jnp.maximum(upper, -lower) >= _LEAST_USE * LARGEST[self.element]
        is_in_range = is_used & (upper <= top) & (lower >= bottom)

        levels = elements.decode(self._encoded(blocks, factors), self.element)
        errors = abs(levels * self._spread(factors) - blocks)
        return is_in_range | self._per_block(jnp.all, errors <= _UNMOVED * abs(blocks))

    def _encoded(self, blocks: jax.Array, factors: jax.Array) -> jax.Array:
        divisors = self._spread(jnp.where(factors == 0, 1, factors))
        return elements.encode(blocks / divisors, self.element)

    def _stored(self, scales: jax.Array) -> jax.Array:
        if self.scale_dtype.itemsize > 1:
            return scales.astype(self.scale_dtype)
        narrow = scales.astype(_E4M3) if self.rule == "nvfp4" else elements.to_e8m0(scales)
        return lax.bitcast_convert_type(narrow, self.scale_dtype)

    def scale_values(self, stored: jax.Array) -> jax.Array:
        """The blocks' scales in float32."""
        if self.scale_dtype.itemsize > 1:
            return stored.astype(np.float32)
        bits = lax.bitcast_convert_type(stored, np.uint8)
        return elements.decode(bits, "e4m3") if self.rule == "nvfp4" else elements.from_e8m0(bits)

    @property
    def _within(self) -> tuple[int, ...]:
        """The axes of ``_in_blocks`` that run within one block."""
        return tuple(range(-1, -2 * len(self.block), -2))

    def _in_blocks(self, x: jax.Array) -> jax.Array:
        """Splits each of the last axes in two: which block, and where in it."""
        for axis, size in zip(self._within, reversed(self.block), strict=True):
            x = grouped(x, axis, min(size, x.shape[axis]))
        return x

    def _whole(self, blocks: jax.Array, shape: Shape) -> jax.Array:
        """The inverse of ``_in_blocks``."""
        lengths = shape[-len(self.block) :]
        for axis, length in zip(reversed(self._within), lengths, strict=True):
            blocks = ungrouped(blocks, axis, length)
        return blocks

    def _per_block(self, reduce: Callable[..., jax.Array], blocks: jax.Array) -> jax.Array:
        """One axis at a time, since a GPU would transpose the weight to reduce two at once."""
        for axis in range(-1, -len(self.block) - 1, -1):
            blocks = reduce(blocks, axis)
        return blocks

    def _spread(self, per_block: jax.Array) -> jax.Array:
        return jnp.expand_dims(per_block, self._within)


def _combined(scales: jax.Array, global_scale: jax.Array | None) -> jax.Array:
    # XLA turns this division into a product for some shapes, so it is written as one for all.
    return scales if global_scale is None else scales * (1 / global_scale)


class Method(NamedTuple):
    """A method of ``quantize_linear_layers``, with its default ``block_size``."""

    element: Element
    rule: Rule
    scale_dtype: str
    block_size: int


METHODS = {
    "int8": Method("int8", "largest", "bfloat16", 256),
    "int4": Method("int4", "signed", "bfloat16", 256),
    "nf4": Method("nf4", "largest", "bfloat16", 256),
    "fp8": Method("e4m3", "largest", "bfloat16", 256),
    "mxfp4": Method("e2m1", "ocp", "uint8", 32),
    "mxfp8": Method("e4m3", "ocp", "uint8", 32),
    "nvfp4": Method("e2m1", "nvfp4", "uint8", 16),
}
_SCHEMES: dict[str, tuple[Element, Rule]] = {
    "fp8": ("e4m3", "nonzero"),
    "fp8-ue8m0": ("e4m3", "power"),
    "int4": ("int4", "nonzero"),
    "mxfp4": ("e2m1", "ocp"),
    "nvfp4": ("e2m1", "nvfp4"),
}


def for_method(
    method: str, axis: int, block_size: int, matrix_axes: tuple[int, ...] = ()
) -> Quantizer:
    """The quantizer whose blocks run along one negative ``axis``."""
    element, rule, scale_dtype, _ = METHODS[method]
    return Quantizer(
        element=element,
        rule=rule,
        scale_dtype=DTYPES[scale_dtype],
        block=(block_size, *[1] * (-axis - 1)),
        matrix_axes=matrix_axes,
    )


def for_checkpoint(stored: StoredWeight) -> Quantizer:
    """The quantizer of a weight in a Hugging Face checkpoint."""
    element, rule = _SCHEMES[stored.scheme]
    return Quantizer(element=element, rule=rule, scale_dtype=stored.scale_dtype, block=stored.block)
