"""Telling NaN and infinite elements from their words, in NumPy or inside a jitted program."""

import functools
from typing import NamedTuple

import numpy as np

from jaxrefit.core import dtypes
from jaxrefit.core.dtypes import Words


class Rule(NamedTuple):
    """A number is NaN or infinite if the bits under ``mask`` of its last word equal ``pattern``.

    Attributes:
        words: The words of a number. A complex element has two numbers.
    """

    mask: int
    pattern: int
    words: int


def can_be_non_finite(dtype: np.dtype) -> bool:
    return rule_of(dtype) is not None


def non_finite_flags(words: Words, dtype: np.dtype) -> Words:
    """A flag for each element whose words lie along the last axis. See ``can_be_non_finite``."""
    rule = rule_of(dtype)
    assert rule is not None
    word = words.dtype.type
    flags = words & word(rule.mask) == word(rule.pattern)
    width = dtypes.words_per_element(dtype)
    if width == 1:
        return flags
    by_element = flags.reshape(*flags.shape[:-1], flags.shape[-1] // width, width)
    return by_element[..., rule.words - 1 :: rule.words].any(axis=-1)


@functools.cache
def rule_of(dtype: np.dtype) -> Rule | None:
    """None for a dtype whose elements are all finite."""
    if dtype.kind == "c":
        return rule_of(np.finfo(dtype).dtype)
    if not dtypes.is_float(dtype):
        return None
    if dtype.itemsize > 1:
        lowest, bits = dtypes.exponent_field(dtype)
        exponent = (2**bits - 1) << lowest
        return Rule(exponent, exponent, dtypes.words_per_element(dtype))

    # Each of the narrow types has its own convention, so all their values are tried.
    words = np.arange(2 ** dtypes.itemsize_bits(dtype), dtype=np.uint8)
    with np.errstate(invalid="ignore"):
        special = words[~np.isfinite(words.view(dtype))]
    if not special.size:
        return None
    always_set = int(np.bitwise_and.reduce(special))
    always_clear = int(np.bitwise_and.reduce(~special))
    return Rule(always_set | always_clear, always_set, 1)
