"""A ``dot_general`` in fp8 with delayed scaling: each step's scales come from earlier steps."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxrefit.infra.quantization.dot import Product
from jaxrefit.infra.quantization.overwrite import OverWriteWithGradient

_FORWARD, _BACKWARD = jnp.float8_e4m3fn, jnp.float8_e5m2


class Fp8Dot(nnx.Module):
    """Rounds the operands to e4m3, and the gradient of the result to e5m2.

    Attributes:
        fp8_amax: ``(3, history + 1)``. Each row holds the largest magnitudes of the last steps,
            newest first, and then a count. The rows are the left operand, the right one and the
            gradient. The backward pass returns the next state as this variable's gradient, so a
            layer that runs n times in a step returns the sum of n states. The count says so: the
            older entries are divided by it, and the newest stays a sum, which bounds them all.
            A count below 1 says that the gradients were scaled down, as after loss scaling.
    """

    def __init__(self, fp8_amax: OverWriteWithGradient) -> None:
        self.fp8_amax = fp8_amax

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
        lhs, rhs, state = _varying_alike(lhs, rhs, self.fp8_amax[...])
        return _product(product, (lhs.dtype, rhs.dtype), lhs, rhs, jnp.unstack(state))


def _varying_alike(*arrays: jax.Array) -> list[jax.Array]:
    """Inside ``shard_map``, this has JAX sum the gradients of what the shards have in common."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    missing = [tuple(sorted(set().union(*varying) - axes)) for axes in varying]
    return [jax.lax.pcast(x, axes, to="varying") for x, axes in zip(arrays, missing, strict=True)]


def _narrowed(x: jax.Array, state: jax.Array, dtype: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
    """``x`` in fp8, its scale, and the next state."""
    x, top = x.astype(np.float32), float(jnp.finfo(dtype).max)
    count = jnp.where(state[-1] > 0, state[-1], 1)
    past = jnp.concatenate([state[:1] / jnp.minimum(count, 1), state[1:-1] / count])
    now = jnp.max(jnp.where(jnp.isfinite(x), abs(x), 0), initial=0)
    # With no history yet, this step's own magnitude is the best guess.
    amax = jnp.where(past.max() > 0, past.max(), now).astype(np.float32)
    scale = jnp.where(amax / top > 0, amax / top, 1)
    # e4m3 overflows to NaN. Infinity is left to do so, or a loss scaler could not see it.
    narrow = jnp.where(jnp.isfinite(x), (x / scale).clip(-top, top), x).astype(dtype)
    following = jnp.concatenate([now[None], past[:-1], jnp.ones(1)])
    return narrow, scale, following.astype(state.dtype)


def _forward(
    product: Product, dtypes: Any, lhs: jax.Array, rhs: jax.Array, state: Sequence[jax.Array]
) -> tuple[jax.Array, Any]:
    left, right = _narrowed(lhs, state[0], _FORWARD), _narrowed(rhs, state[1], _FORWARD)
    result = product(left[0], right[0], dtype=np.float32) * (left[1] * right[1])
    return result.astype(product.dtype), (left, right, state[2])


def _backward(product: Product, dtypes: Any, saved: Any, gradient: jax.Array) -> Any:
    left, right, state = saved
    back = _narrowed(gradient, state, _BACKWARD)

    def widened(narrowed: Any, dtype: Any) -> jax.Array:
        return (narrowed[0].astype(np.float32) * narrowed[1]).astype(dtype)

    _, pull_back = jax.vjp(product, widened(left, dtypes[0]), widened(right, dtypes[1]))
    return *pull_back(widened(back, product.dtype)), (left[2], right[2], back[2])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _product(
    product: Product, dtypes: Any, lhs: jax.Array, rhs: jax.Array, state: Sequence[jax.Array]
) -> jax.Array:
    return _forward(product, dtypes, lhs, rhs, state)[0]


_product.defvjp(_forward, _backward)
