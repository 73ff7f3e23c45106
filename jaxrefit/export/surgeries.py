"""Transforms that fold adapters or quantize, in an NNX module or in a plain tree."""

from collections.abc import Mapping

from jaxrefit.arrays.jax_compat import PyTree
from jaxrefit.arrays.weights import has_modules
from jaxrefit.core.errors import InputError, shown
from jaxrefit.export import trees
from jaxrefit.export.mapping import Transform
from jaxrefit.infra.layers import check_roles
from jaxrefit.infra.lora import apply
from jaxrefit.infra.lora.adapter import check_alpha
from jaxrefit.infra.quantization import (
    OWN_BLOCK_SIZE,
    check_quantization,
    dequantize_linear_layers,
    quantize_linear_layers,
)
from jaxrefit.infra.surgery import Pattern, compile_patterns


def adapters() -> Transform:
    """Sends the adapters alone, to a server that has the same base and adapters of its own."""
    return apply.split_lora_params


def fold_lora(
    *, lora_alpha: float | None = None, axes: Mapping[str, str] | None = None
) -> Transform:
    """Folds the adapters in, for a server that has plain layers.

    It takes a module with jaxrefit's adapters or Qwix's, or a plain tree, as from Linen or Equinox.

    >>> import numpy as np
    >>> layer = {"kernel": np.zeros((2, 2)), "lora_a": np.ones((2, 1)), "lora_b": np.ones((1, 2))}
    >>> fold_lora(lora_alpha=3)(layer)
    {'kernel': Array([[3., 3.],
           [3., 3.]], dtype=float32)}

    Args:
        lora_alpha: The update is scaled by ``lora_alpha / rank``. It is needed only where the
            weights do not hold their scale: in a tree, or in a Qwix model without its provider.
        axes: For the weights of a tree whose inputs do not come first: a mapping from patterns to
            the letters of ``register_layer``.
    """
    alpha = None if lora_alpha is None else check_alpha("lora_alpha", lora_alpha)
    if not isinstance(axes, Mapping | None):
        raise InputError(f"axes: expected a mapping from patterns to letters, found {shown(axes)}.")
    roles = {}
    for pattern, letters in (axes or {}).items():
        compile_patterns(pattern, "axes")
        roles[pattern] = check_roles(f"axes[{pattern!r}]", letters)

    def transform(weights: PyTree) -> PyTree:
        if not has_modules(weights):
            return trees.fold_tree(weights, alpha, roles)
        if roles:
            raise InputError(
                "axes: expected None for a module. Use jr.register_layer for its layers."
            )
        return apply.fold_lora(weights, lora_alpha=alpha)

    return transform


def quantize(
    *,
    method: str | None = "int8",
    block_size: int = OWN_BLOCK_SIZE,
    quantization_pattern: Pattern | None = None,
) -> Transform:
    """Quantizes, for a server whose weights went through the same transform.

    For a module that is ``quantize_linear_layers`` with these arguments. In a plain tree, each
    ``kernel`` or ``weight`` that is a matrix becomes a node with its codes and scales.

    A Publisher runs this under ``jit``, where nothing can raise. So a block that holds NaN or
    infinity is sent with a scale of NaN, and is NaN on the server.

    >>> import numpy as np
    >>> served = quantize(block_size=2)({"kernel": np.full((2, 1), 127.0)})
    >>> dequantize()(served)["kernel"].tolist()
    [[127.0], [127.0]]
    """
    method, block_size = check_quantization(method, block_size)
    if quantization_pattern is not None:
        compile_patterns(quantization_pattern, "quantization_pattern")

    def transform(weights: PyTree) -> PyTree:
        if has_modules(weights):
            return quantize_linear_layers(
                weights,
                method=method,
                block_size=block_size,
                quantization_pattern=quantization_pattern,
                verbose=False,
            )
        if method == "none":
            return weights
        return trees.quantize_tree(weights, method, block_size, quantization_pattern)

    return transform


def dequantize() -> Transform:
    """The inverse of ``quantize``. A Linen server calls it inside ``jit``, before ``apply``."""

    def transform(weights: PyTree) -> PyTree:
        if has_modules(weights):
            return dequantize_linear_layers(weights)
        return trees.dequantize_tree(weights)

    return transform
