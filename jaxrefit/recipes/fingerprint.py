"""A SHA-256 of a model's weights that shares no code with jaxrefit, so that it can audit it."""

import hashlib

import numpy as np
from flax import nnx
from jax.typing import DTypeLike


def fingerprint(model: nnx.Module, dtype: DTypeLike | None = None) -> str:
    """Hashes the path, dtype, shape and bytes of each variable.

    NumPy first casts the parameters to `dtype`. Quantized codes and scales are not parameters.
    """
    sha = hashlib.sha256()
    for path, variable in nnx.to_flat_state(nnx.state(model)):
        cast = dtype if isinstance(variable, nnx.Param) else None
        values = np.ascontiguousarray(variable[...], cast)
        sha.update(f"{path} {values.dtype} {values.shape}".encode())
        sha.update(values.view(np.uint8).data)
    return sha.hexdigest()
