"""An adapter's settings, and the checks of the values that they are made from."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrefit.core.errors import InputError, check_count, is_finite, shown

_MAX_RANK = 2**16


@dataclass(frozen=True, kw_only=True)
class Settings:
    """``lookup_only`` marks an embedding's adapter that a tied head does not see, as in PEFT."""

    rank: int
    alpha: float
    dropout: float = 0.0
    rslora: bool = False
    dora: bool = False
    lookup_only: bool = False

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rslora else self.rank)


def check_rank(name: str, value: object) -> int:
    if (rank := check_count(name, value, 1)) > _MAX_RANK:
        raise InputError(f"{name}: expected a rank of at most {_MAX_RANK}, found {shown(rank)}.")
    return rank


def check_alpha(name: str, value: Any) -> float:
    if not is_finite(value) or float(value) <= 0:
        raise InputError(f"{name}: expected a positive number, found {shown(value)}.")
    return float(value)


def check_dropout(name: str, value: Any) -> float:
    if not is_finite(value) or not 0 <= float(value) < 1:
        raise InputError(
            f"{name}: expected a rate of at least 0 and below 1, found {shown(value)}."
        )
    return float(value)


def check_dtype(value: Any) -> np.dtype:
    try:
        dtype = np.dtype(jnp.dtype(value))
    except (TypeError, ValueError):
        dtype = np.dtype(object)
    is_float = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1
    if not is_float or jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise InputError(f"param_dtype: expected a type such as float32, found {shown(value)}.")
    return dtype
