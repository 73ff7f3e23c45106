"""The dtype that a layer computes in."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxrefit.core.errors import InputError, check_flag


def canonicalize_dtype(
    *args: Any, dtype: DTypeLike | None = None, inexact: bool = True
) -> np.dtype:
    """``dtype`` if given, and otherwise the one that ``args`` promote to. ``None``s are skipped.

    With ``inexact``, integer arguments give a floating dtype, and an integer ``dtype`` is an error.

    >>> canonicalize_dtype(jnp.ones(2, jnp.bfloat16), None, 1.0)
    dtype(bfloat16)
    """
    inexact = check_flag("inexact", inexact)
    given = [arg for arg in args if arg is not None]
    if dtype is None and not given:
        raise InputError("canonicalize_dtype: expected an array or a dtype, found neither.")
    try:
        if dtype is None:
            given = [jnp.asarray(x) if isinstance(x, list | tuple) else x for x in given]
            dtype = jnp.result_type(*given)
            if inexact and not jnp.issubdtype(dtype, jnp.inexact):
                dtype = jnp.promote_types(jnp.float32, dtype)
        found = jnp.dtype(dtype)
    except (TypeError, ValueError) as error:
        raise InputError(f"canonicalize_dtype: found no dtype to compute in. {error}") from None
    if inexact and not jnp.issubdtype(found, jnp.inexact):
        raise InputError(
            f"dtype: expected a floating or complex dtype, found {found}. "
            "Pass inexact=False to allow it."
        )
    return found
