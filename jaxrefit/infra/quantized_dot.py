"""Products in integers or in fp8, and the surgeries that give them to a model's layers."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from jaxrefit.arrays.jax_compat import einsum_with
from jaxrefit.core.errors import InputError, check_choice, check_count, shown
from jaxrefit.infra.elements import as_float32
from jaxrefit.infra.forward import set_dot_general
from jaxrefit.infra.layers import Layer, choose_layers, runs_flax_code
from jaxrefit.infra.placement import compute, is_abstract, sharding_of
from jaxrefit.infra.surgery import M, Pattern, holders, operate, replace_everywhere

if TYPE_CHECKING:
    import optax

Mode = Literal["train", "serve", "convert"]

_FORWARD, _BACKWARD = jnp.float8_e4m3fn, jnp.float8_e5m2
_MAX_HISTORY = 2**16


def get_dot_general_by_bits(bits: int | None = None, mode: Mode = "train") -> dict[str, Any]:
    """Arguments that give an ``nnx.Linear`` or ``nnx.LinearGeneral`` a quantized product.

    Both operands are rounded to symmetric integers, with a scale for each row and each column.

    >>> layer = nnx.Linear(64, 32, rngs=nnx.Rngs(0), **get_dot_general_by_bits(8, "serve"))
    >>> layer.dot_general
    QuantizedDot(bits=8, mode='serve')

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

    def __call__(self, lhs: Any, rhs: Any, precision: Any = None, dtype: Any = None) -> jax.Array:
        return lax.dot_general(
            lhs,
            rhs,
            (self.contracted, self.batched),  # type: ignore[arg-type]
            precision=self.precision if precision is None else precision,
            preferred_element_type=self.dtype if dtype is None else dtype,
            out_sharding=self.out_sharding,
        )


class _DotGeneral:
    """A function with the arguments of ``lax.dot_general``, whose subclass does the product."""

    def __call__(
        self,
        lhs: jax.Array,
        rhs: jax.Array,
        dimension_numbers: lax.DotDimensionNumbers,
        precision: lax.PrecisionLike = None,
        preferred_element_type: DTypeLike | None = None,
        *,
        out_sharding: Any = None,
    ) -> jax.Array:
        if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in (lhs, rhs)):
            raise InputError(
                f"A quantized dot_general expects floating-point operands, found {lhs.dtype} and "
                f"{rhs.dtype}. It does the rounding itself."
            )
        contracted, batched = (tuple(tuple(map(int, a)) for a in p) for p in dimension_numbers)
        dtype = preferred_element_type
        dtype = np.dtype(jnp.result_type(lhs, rhs) if dtype is None else dtype)
        product = Product(contracted, batched, precision, dtype, out_sharding)
        return self._multiply(product, lhs, rhs)

    def _multiply(self, product: Product, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        raise NotImplementedError


@dataclass(frozen=True)
class QuantizedDot(_DotGeneral):
    """It compares by value, so two models built alike share their compiled programs."""

    bits: int
    mode: str

    def _multiply(self, product: Product, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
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


class OverWriteWithGradient(nnx.Param):
    """State that the backward pass computes, and returns in the place of a gradient.

    It is a ``Param`` so that ``nnx.grad`` reaches it. An ordinary optimizer would step it as if
    that were a gradient: wrap yours in ``overwrite_with_gradient``.
    """


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Overwritten:
    """A flag for each leaf. ``nnx.Optimizer`` shows the variables' types only to ``init``."""

    flags: tuple[bool, ...]


class OverwriteState(NamedTuple):
    overwritten: _Overwritten
    inner_state: Any


def overwrite_with_gradient(
    optimizer: "optax.GradientTransformation",
) -> "optax.GradientTransformationExtraArgs":
    """Wraps an optax optimizer, so that ``OverWriteWithGradient`` variables take their gradients.

    ``optimizer`` never sees them, so they count in no norm and get no moments or decay. Their
    update is ``gradient - value``, which ``optax.apply_updates`` adds, so the result is exact up
    to a rounding of the larger of the two. Chain nothing after this.
    """
    import optax

    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise InputError(
            f"optimizer: expected one such as optax.adam(1e-3), found {optimizer!r:.80}."
        )

    def masked(tree: Any, flags: tuple[bool, ...]) -> optax.GradientTransformationExtraArgs:
        mask = jax.tree.unflatten(jax.tree.structure(tree), [not flag for flag in flags])
        return optax.masked(optimizer, lambda _: mask)

    def init(params: Any) -> OverwriteState:
        nodes = jax.tree.leaves(params, lambda node: isinstance(node, nnx.Variable))
        flags = tuple(
            isinstance(node, OverWriteWithGradient) for node in nodes for _ in jax.tree.leaves(node)
        )
        if not any(flags):
            raise InputError(
                "overwrite_with_gradient: expected an OverWriteWithGradient variable among the "
                "parameters, found none. Give init an nnx.State, not bare arrays, and with LoRA "
                "use wrt=(nnx.LoRAParam, jr.OverWriteWithGradient)."
            )
        return OverwriteState(_Overwritten(flags), masked(params, flags).init(params))

    def update(gradients: Any, state: OverwriteState, params: Any = None, **extra: Any) -> Any:
        if params is None:
            raise InputError("overwrite_with_gradient: update() needs the params. Pass them.")
        flags = state.overwritten.flags
        updates, inner = masked(gradients, flags).update(
            gradients, state.inner_state, params, **extra
        )
        leaves, structure = jax.tree.flatten(updates)
        rows = zip(flags, leaves, jax.tree.leaves(params), strict=True)
        changes = [new - old if flag else new for flag, new, old in rows]
        return jax.tree.unflatten(structure, changes), OverwriteState(state.overwritten, inner)

    return optax.GradientTransformationExtraArgs(init, update)


class Fp8Dot(_DotGeneral, nnx.Module):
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

    def _multiply(self, product: Product, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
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


class EinsumOp(nnx.Module):
    """``jnp.einsum``, on another ``dot_general``."""

    def __init__(self, dot_general: Any) -> None:
        self.dot_general = dot_general

    def __call__(self, *operands: Any, **options: Any) -> jax.Array:
        # jnp.einsum caches by the identity of this function, and a module's state can change.
        def dot_general(*args: Any, **kwargs: Any) -> jax.Array:
            return self.dot_general(*args, **kwargs)

        is_static = isinstance(self.dot_general, QuantizedDot)
        dot = self.dot_general if is_static else dot_general
        return einsum_with(dot, *operands, **options)


def apply_quantized_dot_general(
    model: M,
    /,
    *,
    bits: int | None,
    mode: Mode = "train",
    pattern: Pattern | None = None,
    copy: bool = False,
) -> M:
    """Returns a model whose chosen layers use the product of ``get_dot_general_by_bits``.

    >>> apply_quantized_dot_general(nnx.Linear(64, 32, rngs=nnx.Rngs(0)), bits=4).dot_general
    QuantizedDot(bits=4, mode='train')

    Args:
        model: It is left unchanged. It may have had this surgery before, in another mode.
        bits: From 2 to 8. None changes nothing.
        mode: ``"train"`` or ``"serve"``. ``"convert"`` serves too, and also rounds the weights to
            the values that serving uses, in their own dtype.
        pattern: Chooses layers by path. None takes every linear layer.
        copy: Also copies the untouched arrays, so that donating the result spares ``model``.
    """
    check_choice("mode", mode, get_args(Mode))
    dot = get_dot_general_by_bits(bits, "serve" if mode == "convert" else mode).get("dot_general")
    with operate(model, copy=copy) as result:
        if dot is not None:
            layers = choose_layers(result, pattern, "pattern")
            for layer in layers:
                _install(layer, dot)
            if mode == "convert":
                _round_weights(result, layers, dot.bits)
    return result


def apply_fp8_dot_general(
    model: M, /, *, history: int = 16, pattern: Pattern | None = None, copy: bool = False
) -> M:
    """Returns a model whose chosen layers multiply in fp8, with delayed scaling.

    Each gains an ``OverWriteWithGradient`` variable, so train it with an optimizer that is wrapped
    in ``overwrite_with_gradient``.

    >>> layer = apply_fp8_dot_general(nnx.Linear(64, 32, rngs=nnx.Rngs(0)))
    >>> list(nnx.state(layer, OverWriteWithGradient))
    ['dot_general']

    Args:
        model: It is left unchanged.
        history: A scale covers the largest magnitude of this many steps.
        pattern: Chooses layers by path. None takes every linear layer.
        copy: Also copies the untouched arrays, so that donating the result spares ``model``.
    """
    history = check_count("history", history, 1, _MAX_HISTORY)
    with operate(model, copy=copy) as result:
        for layer in choose_layers(result, pattern, "pattern"):
            place = layer.place_like_weight([None, None], [3, history + 1])
            state = compute(
                jnp.zeros,
                [],
                place.sharding,
                abstract=is_abstract(layer.weight),
                shape=place.shape,
                dtype=np.float32,
            )
            _install(layer, Fp8Dot(place.variable(OverWriteWithGradient, state)))
    return result


def _install(layer: Layer, dot: Any) -> None:
    module = layer.module
    if layer.is_embedding:
        raise InputError(
            f"{layer.site.name}: expected a layer that multiplies by its weight, found an "
            f"embedding ({type(module).__name__}). Leave it out of the pattern."
        )
    if not runs_flax_code(module):
        set_dot_general(layer, dot)
        return
    name = "einsum_op" if isinstance(module, nnx.Einsum) else "dot_general"
    old = getattr(module, "dot_general_cls", None) or getattr(module, name)
    ours = isinstance(old, QuantizedDot | Fp8Dot | EinsumOp)
    if not ours and old not in (None, lax.dot_general, jnp.einsum):
        raise InputError(
            f"{layer.site.name}: expected the ordinary {name}, found {old!r:.80}, which this "
            "would drop. Leave the layer out of the pattern."
        )
    delattr(module, name)  # Flax remembers whether an attribute holds arrays.
    setattr(module, name, EinsumOp(dot) if name == "einsum_op" else dot)


def _round_weights(model: nnx.Module, layers: list[Layer], bits: int) -> None:
    held, replacements = holders(model), {}
    axes = {(id(layer.module), layer.attribute): tuple(layer.axes("i")) for layer in layers}
    for layer in layers:
        weight, summed = layer.dense_variable("convert"), tuple(layer.axes("i"))
        for site, name in held[id(weight)]:
            if axes.get((id(site.module), name)) != summed:
                raise InputError(
                    f"{layer.name}: converting it would also change its other use, {site.name}."
                    f"{name}. Use mode='serve' for this layer, which gives the same results."
                )
        value = weight.get_value()
        value = compute(rounded, [value], sharding_of(value), axes=summed, bits=bits)
        replacements[id(weight)] = weight.copy(value)
    replace_everywhere(model, replacements)
