"""Block-wise quantization of one array. docs/quantization.md gives the layout."""

import enum

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrefit.infra.compressed import grouped, ungrouped


class QuantizationMethod(enum.StrEnum):
    """How ``quantize_linear_layers`` codes a weight. The plain strings work too."""

    NONE = "none"
    INT8 = "int8"
    INT4 = "int4"
    NF4 = "nf4"
    FP8 = "fp8"


# The quantiles of a normal distribution that QLoRA (Dettmers et al., 2023) defines.
NF4_LEVELS = np.array(
    [
        *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ],
    np.float32,
)
_LARGEST = {"int8": 127.0, "fp8": 448.0, "nf4": 1.0}


def codes_per_byte(method: str) -> int:
    return 2 if method in ("int4", "nf4") else 1


def quantize(
    weight: jax.Array, *, method: str, axis: int, block: int
) -> tuple[jax.Array, jax.Array]:
    """The uint8 codes and bfloat16 scales. A block that is not finite gets such a scale.

    A scale has only 8 significant bits so that it rarely changes from one step to the next, and
    so stays out of a delta. The codes are found with the rounded scale, which costs no accuracy.
    """
    blocks = grouped(as_float32(weight), axis, block)
    high, low = blocks.max(axis, keepdims=True), blocks.min(axis, keepdims=True)
    if method == "int4":  # The extreme maps to -8, so that all sixteen levels are of use.
        scales = jnp.where(high > -low, high, low) / -8
    else:
        scales = jnp.maximum(high, -low) / _LARGEST[method]
    scales = jnp.where(jnp.isfinite(blocks).all(axis, keepdims=True), scales, jnp.nan)
    scales = lax.reduce_precision(jnp.where(scales == 0, 0, scales), 8, 7)
    codes = _encode(blocks / jnp.where(scales == 0, 1, scales), method)
    codes = ungrouped(codes, axis, weight.shape[axis])
    if codes_per_byte(method) == 2:
        even, odd = jnp.unstack(grouped(codes, axis, 2), axis=axis)
        codes = even | odd << 4
    return codes, scales.squeeze(axis).astype(jnp.bfloat16)


def dequantize(
    codes: jax.Array,
    scales: jax.Array,
    *,
    method: str,
    axis: int,
    block: int,
    size: int,
    dtype: np.dtype,
) -> jax.Array:
    if codes_per_byte(method) == 2:
        codes = ungrouped(jnp.stack([codes & 15, codes >> 4], axis), axis, size)
    levels = _decode(grouped(codes, axis, block), method)
    values = ungrouped(levels * jnp.expand_dims(scales, axis).astype(np.float32), axis, size)
    largest = min(float(jnp.finfo(dtype).max), float(np.finfo(np.float32).max))
    return values.clip(-largest, largest).astype(dtype)  # A scale may have been rounded up.


def as_float32(x: jax.Array) -> jax.Array:
    """XLA may skip a cast to a narrow type that is undone at once. This keeps its rounding."""
    mantissa = jnp.finfo(x.dtype).nmant
    x = x.astype(np.float32)
    return lax.reduce_precision(x, 8, mantissa) if mantissa < 23 else x


def _encode(x: jax.Array, method: str) -> jax.Array:
    if method == "nf4":
        edges = (NF4_LEVELS[1:] + NF4_LEVELS[:-1]) / 2
        return jnp.asarray(sum((x > edge).astype(np.uint8) for edge in edges))
    if method == "int4":
        return (x.round().clip(-8, 7) + 8).astype(np.uint8)
    x = x.clip(-_LARGEST[method], _LARGEST[method])  # float8_e4m3fn overflows to NaN.
    narrow = x.astype(jnp.float8_e4m3fn) if method == "fp8" else x.round().astype(np.int8)
    return lax.bitcast_convert_type(narrow, np.uint8)


def _decode(codes: jax.Array, method: str) -> jax.Array:
    if method == "nf4":  # Selects fuse into the reader, which a gather from a table may not.
        levels = [jnp.full_like(codes, level, np.float32) for level in NF4_LEVELS]
        return lax.select_n(codes.astype(np.int32), *levels)
    if method == "int4":
        return codes.astype(np.float32) - 8
    narrow = jnp.float8_e4m3fn if method == "fp8" else np.int8
    return lax.bitcast_convert_type(codes, narrow).astype(np.float32)
