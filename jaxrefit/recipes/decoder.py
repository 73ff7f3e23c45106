"""A Llama-style decoder: grouped-query attention, rotary positions, RMSNorm and SwiGLU.

With experts and four multipliers, it is Granite's mixture of experts.

Shapes: B batch, T new tokens, S cache slots, D hidden size, K key-value heads, G query heads for
each of those, H head size, E experts, F features of one, V vocabulary. The model computes in the
dtype of its weights, and keeps norms, rotations and softmax in float32.
"""

import contextlib
import types
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

import jaxrefit as jr

from .architecture import DecoderConfig

KeysValues = tuple[jax.Array, jax.Array]  # Each (B, S, K, H).


class Cache(NamedTuple):
    """The keys and values of the tokens seen so far. Slots from `used` on are free."""

    layers: list[KeysValues]
    mask: jax.Array  # (B, S): the slots that hold a token rather than padding.
    used: jax.Array  # A scalar.

    def reserve(self, slots: int) -> "Cache":
        """Returns the cache with room for `slots` more tokens. It must never be overfilled."""
        return Cache(with_room(self.layers, slots), with_room(self.mask, slots), self.used)


def with_room(tree: Any, slots: int) -> Any:
    """Appends `slots` zeros to each array (B, S, ...) of a pytree."""

    def grow(x: jax.Array) -> jax.Array:
        return jnp.pad(x, [(0, slots if axis == 1 else 0) for axis in range(x.ndim)])

    return jax.tree.map(grow, tree)


class Context(NamedTuple):
    """Where the new tokens stand, which is the same for every layer."""

    angles: jax.Array  # (B, T, H / 2)
    visible: jax.Array  # (B, T, S)
    first_slot: jax.Array  # A scalar.


class Attention(nnx.Module):
    def __init__(self, config: DecoderConfig, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.config = config
        queries = config.num_attention_heads * config.head_dim
        keys = config.num_key_value_heads * config.head_dim
        self.q_proj = _linear(config.hidden_size, queries, dtype, rngs)
        self.k_proj = _linear(config.hidden_size, keys, dtype, rngs)
        self.v_proj = _linear(config.hidden_size, keys, dtype, rngs)
        self.o_proj = _linear(queries, config.hidden_size, dtype, rngs)

    def __call__(
        self, x: jax.Array, context: Context, past: KeysValues | None
    ) -> tuple[jax.Array, KeysValues]:
        b, t, _ = x.shape
        heads, size = self.config.num_key_value_heads, self.config.head_dim
        q = _rotate(self.q_proj(x).reshape(b, t, -1, size), context.angles)
        k = _rotate(self.k_proj(x).reshape(b, t, heads, size), context.angles)
        v = self.v_proj(x).reshape(b, t, heads, size)
        if past is not None:
            k = jax.lax.dynamic_update_slice_in_dim(past[0], k, context.first_slot, axis=1)
            v = jax.lax.dynamic_update_slice_in_dim(past[1], v, context.first_slot, axis=1)

        q = q.reshape(b, t, heads, -1, size)
        scale = self.config.attention_multiplier or size**-0.5
        scores = jnp.einsum("btkgh,bskh->bkgts", q, k).astype(jnp.float32) * scale
        # A padding token sees nothing, and a row of -inf would make its softmax NaN.
        scores = jnp.where(context.visible[:, None, None], scores, jnp.finfo(jnp.float32).min)
        mixed = jnp.einsum("bkgts,bskh->btkgh", jax.nn.softmax(scores).astype(v.dtype), v)
        return self.o_proj(mixed.reshape(b, t, -1), out_sharding=_by_batch(x)), (k, v)


class MLP(nnx.Module):
    def __init__(self, config: DecoderConfig, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.gate_proj = _linear(config.hidden_size, config.intermediate_size, dtype, rngs)
        self.up_proj = _linear(config.hidden_size, config.intermediate_size, dtype, rngs)
        self.down_proj = _linear(config.intermediate_size, config.hidden_size, dtype, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        gated = jax.nn.silu(self.gate_proj(x)) * self.up_proj(x)
        return self.down_proj(gated, out_sharding=_by_batch(x))


class Experts(nnx.Module):
    """Several MLPs, of which a router mixes a few for each token.

    Every expert computes every token, and those not chosen get a weight of zero. That drops no
    token and fits any mesh, but does the work of all the experts.
    """

    def __init__(self, config: DecoderConfig, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        e, d, f = config.num_local_experts, config.hidden_size, config.intermediate_size
        self.router = _linear(d, e, dtype, rngs)
        self.top_k = jr.routing.TopK(config.num_experts_per_tok)
        # In these layouts each product is one matrix product, with no kernel to transpose.
        self.gate_up_proj = _stacked("btd,efd->btef", (e, 2 * f, d), d, dtype, rngs)
        self.down_proj = _stacked("btef,efd->btd", (e, f, d), f, dtype, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        scores = self.router(x, out_sharding=_by_batch(x)).astype(jnp.float32)
        best, experts = self.top_k(scores)
        is_chosen = experts[..., None] == jnp.arange(scores.shape[-1])
        weights = (is_chosen * jax.nn.softmax(best)[..., None]).sum(axis=-2)  # (B, T, E)
        gate, up = jnp.split(self.gate_up_proj(x), 2, axis=-1)
        gated = jax.nn.silu(gate) * up * weights[..., None].astype(x.dtype)
        return self.down_proj(gated, out_sharding=_by_batch(x))


class Layer(nnx.Module):
    def __init__(self, config: DecoderConfig, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.residual_multiplier = config.residual_multiplier
        self.attn_norm = _norm(config, dtype, rngs)
        self.attn = Attention(config, dtype=dtype, rngs=rngs)
        self.mlp_norm = _norm(config, dtype, rngs)
        self.mlp = (Experts if config.num_local_experts else MLP)(config, dtype=dtype, rngs=rngs)

    def __call__(
        self, x: jax.Array, context: Context, past: KeysValues | None
    ) -> tuple[jax.Array, KeysValues]:
        attended, present = self.attn(self.attn_norm(x), context, past)
        x = x + _scaled(attended, self.residual_multiplier)
        return x + _scaled(self.mlp(self.mlp_norm(x)), self.residual_multiplier), present


class Decoder(nnx.Module):
    """The language model. On a mesh with Explicit axes, call it under `jax.set_mesh`."""

    def __init__(
        self, config: DecoderConfig, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs
    ) -> None:
        self.config = config
        self.embed = nnx.Embed(config.vocab_size, config.hidden_size, param_dtype=dtype, rngs=rngs)
        self.layers = nnx.List(
            Layer(config, dtype=dtype, rngs=rngs) for _ in range(config.num_hidden_layers)
        )
        self.norm = _norm(config, dtype, rngs)
        if not config.tie_word_embeddings:
            self.head = _linear(config.hidden_size, config.vocab_size, dtype, rngs)

    def __call__(self, tokens: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        """Maps tokens (B, T) to float32 logits (B, T, V). `mask` is false at padding."""
        return self.logits(self.features(tokens, mask)[0])

    def features(
        self, tokens: jax.Array, mask: jax.Array | None = None, cache: Cache | None = None
    ) -> tuple[jax.Array, Cache]:
        """Returns the features (B, T, D) of tokens that follow `cache`, and the cache with them."""
        mask = jnp.ones_like(tokens, bool) if mask is None else mask
        count = tokens.shape[1]
        first_slot = jnp.int32(0) if cache is None else cache.used
        if cache is not None:
            mask = jax.lax.dynamic_update_slice_in_dim(cache.mask, mask, first_slot, axis=1)
        slots = first_slot + jnp.arange(count)
        visible = mask[:, None, :] & (jnp.arange(mask.shape[1]) <= slots[:, None])
        positions = visible.sum(axis=-1) - 1  # Padding takes a slot, but no position.
        half = self.config.head_dim // 2
        frequencies = self.config.rope_theta ** (-jnp.arange(half, dtype=jnp.float32) / half)
        context = Context(positions[..., None] * frequencies, visible, first_slot)

        x = self.embed(tokens, out_sharding=_by_batch(tokens))
        x = _scaled(x, self.config.embedding_multiplier)
        layers = []
        for index, layer in enumerate(self.layers):
            x, present = layer(x, context, None if cache is None else cache.layers[index])
            layers.append(present)
        return self.norm(x), Cache(layers, mask, first_slot + count)

    def record_routes(self) -> contextlib.AbstractContextManager[Any]:
        """`jr.routing.record_routes`, except that a model without experts records None."""
        if self.config.num_local_experts:
            return jr.routing.record_routes(self)
        return contextlib.nullcontext(types.SimpleNamespace(routes=None))

    def logits(self, features: jax.Array) -> jax.Array:
        """Maps features (B, ..., D) to float32 logits (B, ..., V)."""
        head = self.embed.attend if self.config.tie_word_embeddings else self.head
        logits = head(features, out_sharding=_by_batch(features)).astype(jnp.float32)
        return _scaled(logits, 1 / self.config.logits_scaling)


def _linear(inputs: int, outputs: int, dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, use_bias=False, param_dtype=dtype, rngs=rngs)


def _stacked(
    equation: str, shape: tuple[int, ...], inputs: int, dtype: DTypeLike, rngs: nnx.Rngs
) -> nnx.Einsum:
    initializer = nnx.initializers.normal(inputs**-0.5)
    return nnx.Einsum(equation, shape, param_dtype=dtype, kernel_init=initializer, rngs=rngs)


def _norm(config: DecoderConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.RMSNorm:
    size, epsilon = config.hidden_size, config.rms_norm_eps
    return nnx.RMSNorm(size, epsilon=epsilon, param_dtype=dtype, rngs=rngs)


def _scaled(x: jax.Array, factor: float) -> jax.Array:
    # In float32, since a product with bfloat16 would first round the factor itself.
    return x if factor == 1 else (x.astype(jnp.float32) * factor).astype(x.dtype)


def _rotate(x: jax.Array, angles: jax.Array) -> jax.Array:
    """Rotates x (B, T, heads, H). Feature i pairs with i + H / 2, as in Hugging Face weights."""
    cos, sin = jnp.cos(angles)[:, :, None], jnp.sin(angles)[:, :, None]
    low, high = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1).astype(x.dtype)


def _by_batch(x: jax.Array) -> NamedSharding | None:
    """The sharding that splits the batch as `x` does, and nothing else.

    Explicit axes ask for it wherever a sharded axis is summed over. Auto axes ask for nothing.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.explicit_axes:
        return None
    return NamedSharding(mesh, PartitionSpec(jax.typeof(x).sharding.spec[0]))
