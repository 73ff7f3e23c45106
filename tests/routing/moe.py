"""Small mixtures of experts: layers in a list, rematerialized, or stacked for scan."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxrefit as jr
from tests.compiling import quick_jit

VOCAB, WIDTH, EXPERTS, LAYERS, K = 512, 16, 8, 3, 2


class Block(nnx.Module):
    def __init__(self, router, experts, *, layer_index=None, flat=False):
        self.router, self.experts, self.flat = nnx.Param(router), nnx.Param(experts), flat
        self.top_k = jr.routing.TopK(K, layer_index=layer_index)

    def __call__(self, x):
        tokens = x.reshape(-1, WIDTH) if self.flat else x
        values, indices = self.top_k(tokens @ self.router[...])
        chosen = jax.nn.one_hot(indices, EXPERTS, dtype=x.dtype)
        gates = (chosen * jax.nn.softmax(values)[..., None]).sum(axis=-2)
        outputs = jnp.tanh(jnp.einsum("...d,edh->...eh", tokens, self.experts[...]))
        return x + (gates[..., None] * outputs).sum(axis=-2).reshape(x.shape)


class Model(nnx.Module):
    """Tokens (B, S) to logits. Every style has the same weights."""

    def __init__(self, style="list", dtype=np.float32):
        rng = np.random.default_rng(0)

        def draw(*shape):
            return (rng.normal(size=shape) / 3).astype(dtype)

        self.style = style
        self.embed = nnx.Param(draw(VOCAB, WIDTH))
        weights = draw(LAYERS, WIDTH, EXPERTS), draw(LAYERS, EXPERTS, WIDTH, WIDTH)
        if "scan" in style:
            self.layers = Block(*weights, layer_index=range(LAYERS))
        else:
            pairs = zip(*weights, strict=True)
            self.layers = nnx.List(Block(*pair, flat=style == "flat") for pair in pairs)

    def __call__(self, tokens):
        embed = jnp.asarray(self.embed[...])
        x = jax.nn.one_hot(tokens, VOCAB, dtype=embed.dtype) @ embed
        if "alone" not in self.style:  # Else tokens ignore each other, and decoding needs no cache.
            x = x + 0.5 * jnp.cumsum(x, axis=1)

        def apply(x, layer):
            return layer(x)

        if "remat" in self.style:
            apply = nnx.remat(apply)
        if "lax.scan" in self.style:
            x, _ = jax.lax.scan(lambda x, layer: (layer(x), None), x, self.layers)
        elif "scan" in self.style:
            x = nnx.scan(apply, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.layers)
        else:
            for layer in self.layers:
                x = apply(x, layer)
        return (x @ embed.T).astype(jnp.float32)


def random_tokens(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, VOCAB, shape, np.int32)


def random_routes(*shape, experts=EXPERTS, k=K, seed=0):
    """Sound rows (*shape, k)."""
    scores = np.random.default_rng(seed).random((*shape, experts))
    return scores.argsort(axis=-1)[..., :k].astype(jr.routing.route_dtype(experts))


@quick_jit
def forward(model, tokens, routes=None):
    with jr.routing.replay_routes(model, routes), jr.routing.record_routes(model) as recording:
        logits = model(tokens)
    return logits, recording.routes


@quick_jit
def gradients(model, tokens, routes=None):
    def loss(model):
        with jr.routing.replay_routes(model, routes), jr.routing.record_routes(model) as recording:
            logits = model(tokens)
        return jnp.square(logits).mean(), recording.routes

    return nnx.grad(loss, has_aux=True)(model)
