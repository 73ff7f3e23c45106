"""Arrays as *words*: unsigned integers that hold their bits.

Floating-point operations may rewrite NaN payloads and cannot tell the two zeros apart, so all
comparing and writing is done on words. An element of up to 4 bytes is one word of its own size;
bool and the 2- and 4-bit types are the low bits of a byte. A wider element is 2 or 4 uint32 words
along the last axis, low word first, so nothing needs 64-bit mode. A scalar counts as one row.
"""

import functools
from typing import TypeVar

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax

Array = jax.Array | np.ndarray
Shape = tuple[int, ...]
Words = TypeVar("Words", jax.Array, np.ndarray)

_NUMPY_TYPES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 "
    "complex64 complex128"
)
_ML_TYPES = (
    "bfloat16 float8_e3m4 float8_e4m3 float8_e4m3b11fnuz float8_e4m3fn float8_e4m3fnuz "
    "float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn int4 uint4 int2 uint2"
)
DTYPES: dict[str, np.dtype] = {
    **{name: np.dtype(name) for name in _NUMPY_TYPES.split()},
    **{name: np.dtype(getattr(ml_dtypes, name)) for name in _ML_TYPES.split()},
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}  # dtype.name is slow.
FLOATS = frozenset(dtype for dtype in DTYPE_NAMES if jnp.issubdtype(dtype, jnp.floating))


def jax_holds(dtype: np.dtype) -> bool:
    """False for a 64-bit type while x64 is off, which JAX would cut to 32 bits."""
    return jax.dtypes.canonicalize_dtype(dtype) == dtype


def is_float(dtype: np.dtype) -> bool:
    return dtype in FLOATS


def word_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"u{min(dtype.itemsize, 4)}")


def words_per_element(dtype: np.dtype) -> int:
    return max(dtype.itemsize // 4, 1)


def word_shape(shape: Shape, dtype: np.dtype) -> Shape:
    *leading, last = shape or (1,)
    return (*leading, last * words_per_element(dtype))


def exponents(words: Words, dtype: np.dtype) -> Words:
    """The exponent fields of floats, given the last word of each."""
    shift, width = exponent_field(dtype)
    return (words >> shift) & (2**width - 1)


@functools.cache
def exponent_field(dtype: np.dtype) -> tuple[int, int]:
    """The lowest bit of a float's exponent in its last word, and the number of its bits."""
    info = ml_dtypes.finfo(dtype)
    return int(info.nmant) % 32, int(info.nexp)


def unravel(positions: Words, shape: Shape) -> list[Words]:
    """``unravel_index`` in the dtype of ``positions``, by the fast division by a scalar."""
    rest = positions
    coordinates = []
    for length in map(positions.dtype.type, shape[:0:-1]):
        quotient = rest // length
        coordinates.append(rest - quotient * length)
        rest = quotient
    coordinates.append(rest)
    return coordinates[::-1]


def host_words(array: np.ndarray) -> np.ndarray:
    """The words of a NumPy array, in C order. It is a view where one is possible."""
    words = np.ascontiguousarray(array).view(word_dtype(array.dtype))
    if array.dtype == np.bool_:
        return (words != 0).view(np.uint8)
    width = jax.dtypes.itemsize_bits(array.dtype)
    return words & ((1 << width) - 1) if width < 8 else words


def host_values(words: np.ndarray, shape: Shape, dtype: np.dtype) -> np.ndarray:
    """The inverse of ``host_words``, as a view."""
    return words.view(dtype).reshape(shape)


def to_words(array: jax.Array) -> jax.Array:
    """The words of a JAX array."""
    dtype = array.dtype
    if dtype == np.bool_:
        words = array.astype(np.uint8)
    elif jnp.issubdtype(dtype, jnp.complexfloating):
        halves = [lax.bitcast_convert_type(x, np.uint32) for x in (array.real, array.imag)]
        words = jnp.stack(halves, axis=array.ndim)
    else:
        words = lax.bitcast_convert_type(array, _unsigned(dtype)).astype(word_dtype(dtype))
    return words.reshape(word_shape(array.shape, dtype))


def from_words(words: jax.Array, shape: Shape, dtype: np.dtype) -> jax.Array:
    """The inverse of ``to_words``."""
    if dtype == np.bool_:
        return words.reshape(shape) != 0
    if jnp.issubdtype(dtype, jnp.complexfloating):
        halves = jnp.moveaxis(words.reshape(*shape, 2, -1), -2, 0)
        real, imag = (from_words(x, shape, np.finfo(dtype).dtype) for x in halves)
        return lax.complex(real, imag)
    words = words.reshape((*shape, 2) if dtype.itemsize == 8 else shape)
    return lax.bitcast_convert_type(words.astype(_unsigned(dtype)), dtype)


def _unsigned(dtype: np.dtype) -> np.dtype:
    if dtype.itemsize > 1:
        return word_dtype(dtype)
    return DTYPES[f"uint{jax.dtypes.itemsize_bits(dtype)}"]
