"""What each remat policy saves and costs, and how long planning takes. Nothing is allocated.

Usage: python benchmarks/remat.py
"""

import dataclasses
import time
from typing import Any

import jax
import optax
from flax import nnx

import jaxrefit as jr
from jaxrefit.recipes.decoder import Decoder, DecoderConfig

SMOLLM2_135M = DecoderConfig(
    vocab_size=49152,
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=9,
    num_key_value_heads=3,
    head_dim=64,
    tie_word_embeddings=True,
)
LLAMA_70B = DecoderConfig(
    vocab_size=128256,
    hidden_size=8192,
    intermediate_size=28672,
    num_hidden_layers=80,
    num_attention_heads=64,
    num_key_value_heads=8,
    head_dim=128,
)
TOKENS = jax.ShapeDtypeStruct((4, 512), "int32")


def abstract(config: DecoderConfig) -> Decoder:
    return nnx.eval_shape(lambda: Decoder(config, rngs=nnx.Rngs(0)))


def loss(model: Decoder, tokens: jax.Array) -> jax.Array:
    logits = model(tokens)[:, :-1]
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def saved_bytes(model: Decoder) -> int:
    """All that the backward pass holds, weights and logits included."""
    backward = jax.eval_shape(lambda m, t: jax.vjp(lambda m: loss(m, t), m)[1], model, TOKENS)
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(backward))


def timed(name: str, function: Any) -> Any:
    start = time.process_time()
    result = function()
    print(f"70B, {name}: {time.process_time() - start:.1f} CPU seconds")
    return result


def main() -> None:
    model = abstract(dataclasses.replace(SMOLLM2_135M, num_hidden_layers=12))
    comparison = jr.compare_remat_policies(nnx.grad(loss), model, TOKENS)
    print(comparison)
    for policy in comparison.results:
        print(f"{policy}: saves {saved_bytes(jr.remat_layers(model, policy=policy)):,} bytes")

    large = abstract(LLAMA_70B)
    timed("remat_layers", lambda: jr.remat_layers(large))
    timed("trace(...).flops", lambda: jr.trace(large, TOKENS).flops)
    timed("layer_costs", lambda: jr.layer_costs(large, TOKENS))


if __name__ == "__main__":
    main()
