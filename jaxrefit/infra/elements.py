"""The number types of quantized weights. A *level* is the number that a code stands for."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrefit.infra.compressed import grouped, ungrouped

Element = Literal["int8", "int4", "nf4", "e4m3", "e2m1"]

# The quantiles of a normal distribution that QLoRA (Dettmers et al., 2023) defines.
NF4_LEVELS = np.array(
    [
        *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ],
    np.float32,
)
# The magnitude that a block's largest weight is scaled to. int4's levels run from -8 to 7.
LARGEST = {"int8": 127.0, "int4": 7.5, "nf4": 1.0, "e4m3": 448.0, "e2m1": 6.0}
# Half a step beyond the outer levels. Up to here, clipping loses no more than rounding does.
REACH = {"int4": (-8.5, 7.5), "e4m3": (-464.0, 464.0), "e2m1": (-7.0, 7.0)}

_EXPONENT_BITS = 0x7F800000
_MANTISSA_BITS = 0x007FFFFF


def is_nibble(element: Element) -> bool:
    return element in ("int4", "nf4", "e2m1")


def encode(x: jax.Array, element: Element) -> jax.Array:
    """The uint8 code of the level that is nearest to each float32, with ties to even."""
    if element == "nf4":
        edges = (NF4_LEVELS[1:] + NF4_LEVELS[:-1]) / 2
        return jnp.asarray(sum((x > edge).astype(np.uint8) for edge in edges))
    if element == "int4":
        return (x.round().clip(-8, 7) + 8).astype(np.uint8)
    x = x.clip(-LARGEST[element], LARGEST[element])  # float8_e4m3fn overflows to NaN.
    if element == "int8":
        return lax.bitcast_convert_type(x.round().astype(np.int8), np.uint8)
    if element == "e4m3":
        return lax.bitcast_convert_type(nearest_e4m3(x).astype(jnp.float8_e4m3fn), np.uint8)
    level = nearest_float(abs(x), mantissa_bits=1, smallest_step=0.5)
    # The levels 0, 0.5, 1, 1.5, 2, 3, 4 and 6 have the codes 0 to 7.
    magnitude = jnp.where(level <= 2, 2 * level, jnp.minimum(level + 2, 7))
    return magnitude.astype(np.uint8) | jnp.signbit(x).astype(np.uint8) << 3


def decode(codes: jax.Array, element: Element) -> jax.Array:
    """The level of each code, in float32."""
    if element == "nf4":  # Selects fuse into the reader, which a gather from a table may not.
        levels = [jnp.full_like(codes, level, np.float32) for level in NF4_LEVELS]
        return lax.select_n(codes.astype(np.int32), *levels)
    if element == "int4":
        return codes.astype(np.float32) - 8
    if element == "e2m1":
        magnitude = (codes & 7).astype(np.float32)
        level = jnp.where(magnitude <= 4, magnitude / 2, magnitude - 2)
        level = jnp.where(magnitude == 7, 6, level)
        return jnp.where(codes > 7, -level, level)
    narrow = jnp.float8_e4m3fn if element == "e4m3" else np.int8
    return lax.bitcast_convert_type(codes, narrow).astype(np.float32)


def pack(codes: jax.Array, axis: int, word: type = np.uint8) -> jax.Array:
    """Joins neighbouring 4-bit codes on a negative ``axis`` into words, the first lowest."""
    groups = grouped(codes, axis, 2 * np.dtype(word).itemsize)
    words, *others = jnp.unstack(groups.astype(word), axis=axis)
    for place, other in enumerate(others, 1):
        words |= other << 4 * place
    return words


def unpack(codes: jax.Array, axis: int, length: int) -> jax.Array:
    """The inverse of ``pack`` into bytes, for an axis that was of that length."""
    return ungrouped(jnp.stack([codes & 15, codes >> 4], axis), axis, length)


def nearest_float(x: jax.Array, *, mantissa_bits: int, smallest_step: float) -> jax.Array:
    """Rounds float32 as a cast to a narrow float type would, but with no upper limit.

    XLA may skip a cast that is undone at once. It cannot skip this.
    """
    step = jnp.maximum(power_below(x) * 2.0**-mantissa_bits, smallest_step)
    return (x * inverse(step)).round() * step


def nearest_e4m3(x: jax.Array) -> jax.Array:
    return nearest_float(x, mantissa_bits=3, smallest_step=2.0**-9)


def power_below(x: jax.Array) -> jax.Array:
    """The largest power of two that is at most ``abs(x)``, or 0."""
    return lax.bitcast_convert_type(_bits(x) & _EXPONENT_BITS, np.float32)


def power_above(x: jax.Array) -> jax.Array:
    """The smallest power of two that is at least ``x``, which is finite and not negative."""
    return lax.bitcast_convert_type((_bits(x) + _MANTISSA_BITS) & _EXPONENT_BITS, np.float32)


def inverse(power: jax.Array) -> jax.Array:
    """1 over a power of two. A GPU's division may be an ulp off, and this is exact."""
    return lax.bitcast_convert_type((254 << 23) - _bits(power), np.float32)


def to_e8m0(scales: jax.Array) -> jax.Array:
    """The uint8 exponent of each power of two. NaN is 255."""
    return (_bits(scales) >> 23).astype(np.uint8)


def from_e8m0(exponents: jax.Array) -> jax.Array:
    """The inverse of ``to_e8m0``. 0 gives 0, since XLA flushes 2 ** -127 in any case."""
    scales = lax.bitcast_convert_type(exponents.astype(np.int32) << 23, np.float32)
    return jnp.where(exponents == 255, jnp.nan, scales)


def as_float32(x: jax.Array) -> jax.Array:
    """XLA may skip a cast to a narrow type that is undone at once. This keeps its rounding."""
    mantissa = jnp.finfo(x.dtype).nmant
    x = x.astype(np.float32)
    return lax.reduce_precision(x, 8, mantissa) if mantissa < 23 else x


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, np.int32)
