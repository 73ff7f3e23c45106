"""A ``dot_general`` on integers of 2 to 8 bits."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrefit.core.errors import InputError, check_choice, check_count, shown
from jaxrefit.infra.quantization.blocks import as_float32

Mode = Literal["train", "serve", "convert"]


def get_dot_general_by_bits(bits: int | None = None, mode: Mode = "train") -> dict[str, Any]:
    """Arguments that give an ``nnx.Linear`` or ``nnx.LinearGeneral`` a quantized product.

    Both operands are rounded to symmetric integers, with a scale for each row and each column.

    >>> from flax import nnx
    >>> layer = nnx.Linear(8, 4, rngs=nnx.Rngs(0), **get_dot_general_by_bits(8, "serve"))

    Args:
        bits: From 2 to 8. None gives ``{}``, and so the ordinary product.
        mode: ``"train"`` multiplies the rounded operands as floats. ``"serve"`` multiplies the
            integers and accumulates in int32. Both pass gradients straight through the rounding.
            ``"convert"`` is ``"serve"`` with the right operand frozen: it gets no gradient.

    Returns:
        ``{"dot_general": f}``, where ``f`` takes the arguments of ``jax.lax.dot_general``.
    """
    check_choice("mode", mode, get_args(Mode))
    if bits is None:
        return {}
    if check_count("bits", bits, 2) > 8:
        raise InputError(f"bits: expected an integer from 2 to 8, or None, found {shown(bits)}.")
    return {"dot_general": QuantizedDot(int(bits), str(mode))}


@dataclass(frozen=True)
class Product:
    """One call of ``dot_general``, less its operands."""

    contracted: tuple[tuple[int, ...], ...]
    batched: tuple[tuple[int, ...], ...]
    precision: Any
    dtype: np.dtype
    out_sharding: Any

    @staticmethod
    def of(
        lhs: Any, rhs: Any, dimension_numbers: Any, precision: Any, dtype: Any, out_sharding: Any
    ) -> "Product":
        if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in (lhs, rhs)):
            raise InputError(
                f"A quantized dot_general expects floating-point operands, found {lhs.dtype} and "
                f"{rhs.dtype}. It does the rounding itself."
            )
        contracted, batched = (tuple(tuple(map(int, a)) for a in p) for p in dimension_numbers)
        dtype = np.dtype(jnp.result_type(lhs, rhs) if dtype is None else dtype)
        return Product(contracted, batched, precision, dtype, out_sharding)

    def __call__(self, lhs: Any, rhs: Any, precision: Any = None, dtype: Any = None) -> jax.Array:
        return lax.dot_general(
            lhs,
            rhs,
            (self.contracted, self.batched),  # type: ignore[arg-type]
            precision=self.precision if precision is None else precision,
            preferred_element_type=self.dtype if dtype is None else dtype,
            out_sharding=self.out_sharding,
        )


@dataclass(frozen=True)
class QuantizedDot:
    """It compares by value, so two models built alike share their compiled programs."""

    bits: int
    mode: str

    def __call__(
        self,
        lhs: jax.Array,
        rhs: jax.Array,
        dimension_numbers: Any,
        precision: Any = None,
        preferred_element_type: Any = None,
        *,
        out_sharding: Any = None,
    ) -> jax.Array:
        product = Product.of(
            lhs, rhs, dimension_numbers, precision, preferred_element_type, out_sharding
        )
        if self.mode == "train":
            return _float_product(product, self.bits, lhs, rhs)
        terms = math.prod(lhs.shape[axis] for axis in product.contracted[0])
        if terms > (limit := (2**31 - 1) // _largest(self.bits) ** 2):
            raise InputError(
                f"A {self.bits}-bit product expects to sum at most {limit} terms, which int32 "
                f"always holds, found {terms}. Use fewer bits, or split the contraction."
            )
        rhs = lax.stop_gradient(rhs) if self.mode == "convert" else rhs
        return _integer_product(product, self.bits, lhs, rhs)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def rounded(x: jax.Array, axes: Sequence[int], bits: int) -> jax.Array:
    """``x`` as the product sees it, when ``axes`` are contracted."""
    levels, scale = _levels(x, axes, bits)
    return (levels * scale).astype(x.dtype)


@rounded.defjvp
def _straight_through(axes: Sequence[int], bits: int, primals: Any, tangents: Any) -> Any:
    return rounded(primals[0], axes, bits), tangents[0]


def _largest(bits: int) -> int:
    return 2 ** (bits - 1) - 1


def _levels(x: jax.Array, axes: Sequence[int], bits: int) -> tuple[jax.Array, jax.Array]:
    x, top = as_float32(jnp.asarray(x)), _largest(bits)
    scale = jnp.max(abs(x), tuple(axes), keepdims=True, initial=0) / top
    return (x / jnp.where(scale == 0, 1, scale)).round().clip(-top, top), scale


def _float_product(product: Product, bits: int, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    left, right = product.contracted
    return product(rounded(lhs, left, bits), rounded(rhs, right, bits))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _integer_product(product: Product, bits: int, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    left, left_scale = _levels(lhs, product.contracted[0], bits)
    right, right_scale = _levels(rhs, product.contracted[1], bits)
    sums = product(left.astype(np.int8), right.astype(np.int8), lax.Precision.DEFAULT, np.int32)
    # The scales' contracted axes have one element, so this lays them out like the result.
    scales = product(left_scale, right_scale, lax.Precision.HIGHEST, np.float32)
    return (sums.astype(np.float32) * scales).astype(product.dtype)


@_integer_product.defjvp
def _as_in_training(product: Product, bits: int, primals: Any, tangents: Any) -> Any:
    _, tangent = jax.jvp(functools.partial(_float_product, product, bits), primals, tangents)
    return _integer_product(product, bits, *primals), tangent
