"""The dtypes that jaxrefit takes, and their *words*: unsigned integers that hold their bits.

Floating-point operations may rewrite NaN payloads and cannot tell the two zeros apart, so all
comparing and writing is done on words. An element of up to 4 bytes is one word of its own size;
bool and the 2- and 4-bit types are the low bits of a byte. A wider element is 2 or 4 uint32 words
along the last axis, low word first, so nothing needs 64-bit mode. A scalar counts as one row.
"""

import functools
from typing import Any, TypeVar

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

Shape = tuple[int, ...]
Words = TypeVar("Words", bound=Any)  # A NumPy or a JAX array of words.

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
FLOATS = frozenset(dtype for name, dtype in DTYPES.items() if "float" in name)
_WORD_DTYPES = {size: np.dtype(f"u{size}") for size in (1, 2, 4)}
_NARROW_BITS = {
    **{DTYPES[name]: 4 for name in ("float4_e2m1fn", "int4", "uint4")},
    **{DTYPES[name]: 2 for name in ("int2", "uint2")},
}
# These are abstract types and not dtypes, but NumPy 2.0 would turn each into a concrete dtype.
_KINDS_OF_NUMBER = {
    np.number,
    np.integer,
    np.signedinteger,
    np.unsignedinteger,
    np.inexact,
    np.floating,
    np.complexfloating,
}


def is_float(dtype: np.dtype) -> bool:
    return dtype in FLOATS


def word_dtype(dtype: np.dtype) -> np.dtype:
    return _WORD_DTYPES[min(dtype.itemsize, 4)]


def words_per_element(dtype: np.dtype) -> int:
    return max(dtype.itemsize // 4, 1)


def word_shape(shape: Shape, dtype: np.dtype) -> Shape:
    *leading, last = shape or (1,)
    return (*leading, last * words_per_element(dtype))


@functools.cache
def exponent_field(dtype: np.dtype) -> tuple[int, int]:
    """The lowest bit of a float's exponent in its last word, and the number of its bits."""
    info = ml_dtypes.finfo(dtype)
    return int(info.nmant) % 32, int(info.nexp)


def host_words(array: np.ndarray) -> np.ndarray:
    """The words of a NumPy array, in C order. It is a view where one is possible."""
    words = np.ascontiguousarray(array).view(word_dtype(array.dtype))
    if array.dtype == np.bool_:
        return (words != 0).view(np.uint8)
    width = itemsize_bits(array.dtype)
    return words & ((1 << width) - 1) if width < 8 else words


def host_values(words: np.ndarray, shape: Shape, dtype: np.dtype) -> np.ndarray:
    """The inverse of ``host_words``, as a view."""
    return words.view(dtype).reshape(shape)


def itemsize_bits(dtype: np.dtype) -> int:
    """The bits of one element, which for the 2- and 4-bit types are fewer than it takes."""
    return _NARROW_BITS.get(dtype, 8 * dtype.itemsize)


def parse_dtype(value: DTypeLike) -> np.dtype | None:
    """The dtype that a user means by one of ``DTYPES``, a scalar type or a dtype, or else None."""
    if isinstance(value, str):
        return DTYPES.get(value)
    if isinstance(value, type) and value in _KINDS_OF_NUMBER:
        return None
    try:
        dtype = np.dtype(value)
    except (TypeError, ValueError):
        return None
    return dtype if value is not None and dtype in DTYPE_NAMES else None
