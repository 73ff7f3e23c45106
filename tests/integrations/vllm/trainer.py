"""Real training steps of SmolLM2-135M-Instruct in JAX: Adam on float32 masters."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import snapshot_download

import jaxrefit as jr
from jaxrefit.recipes.hub import Tokenizer
from tests.integrations.vllm import tiny

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = (
    "A lighthouse keeper climbs the stairs each evening, trims the wick, and winds the clock.",
    "To add two fractions, first write them over the same denominator, and then add the tops.",
    "The river freezes in January, and the ferry waits on the bank until the ice has broken.",
)
LAYERS = "model.layers"


def download():
    files = ["*config.json", "model.safetensors", "tokenizer.json"]
    return Path(snapshot_download(MODEL, allow_patterns=files, ignore_patterns="onnx/*"))


def train(directory, steps):
    """Yields the bf16 weights under their checkpoint's names: as loaded, and after each step."""
    config = json.loads((directory / "config.json").read_text())
    tokenizer = Tokenizer(directory)
    batches = [tokenizer.encode(TEXTS[n % len(TEXTS)])[:16] for n in range(1, steps + 1)]
    return train_on(batches, jr.checkpoint.load_hf(directory), config, jnp.bfloat16)


def train_on(batches, tensors, config, dtype, learning_rate=1e-6):
    """Yields the tensors in ``dtype``: as given, and after a step on each list of tokens."""
    layers = range(config["num_hidden_layers"])
    masters = stack_layers(tensors, config)
    optimizer = optax.adam(learning_rate)

    def step(masters, state, tokens):
        updates, state = optimizer.update(jax.grad(loss)(masters, tokens, config), state)
        return optax.apply_updates(masters, updates), state

    step = jax.jit(step, donate_argnums=(0, 1))
    state = optimizer.init(masters)
    for tokens in (None, *batches):
        if tokens is not None:
            masters, state = step(masters, state, jnp.array(tokens))
        served = jax.tree.map(lambda x: np.array(x.astype(dtype)), masters)
        stacked = served.pop(LAYERS)
        yield served | {f"{LAYERS}.{n}.{k}": stacked[k][n] for k in stacked for n in layers}


def stack_layers(tensors, config):
    """A checkpoint's tensors in float32, with those of the layers stacked for ``scan``."""
    keys = {name.split(".", 3)[3] for name in tensors if name.startswith(LAYERS)}
    layers = range(config["num_hidden_layers"])
    weights = {name: x for name, x in tensors.items() if not name.startswith(LAYERS)}
    weights[LAYERS] = {k: jnp.stack([tensors[f"{LAYERS}.{n}.{k}"] for n in layers]) for k in keys}
    return jax.tree.map(lambda x: jnp.array(x, jnp.float32), weights)


def loss(weights, tokens, config):
    return -log_probabilities(weights, tokens, config).mean()


def log_probabilities(weights, tokens, config):
    """Those of each token after the first, under a Llama with a tied head."""
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    size = config["hidden_size"] // heads
    frequencies = config["rope_theta"] ** (-np.arange(0, size, 2) / size)
    angles = np.arange(len(tokens))[:, None, None] * frequencies

    def norm(x, scale):
        return scale * x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + config["rms_norm_eps"])

    def rotate(x):
        (low, high), cos, sin = jnp.split(x, 2, -1), np.cos(angles), np.sin(angles)
        return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1)

    def layer(x, own):
        def project(name, inputs):
            return inputs @ own[f"{name}_proj.weight"].T

        normed = norm(x, own["input_layernorm.weight"])
        q, k, v = (
            project(f"self_attn.{name}", normed).reshape(len(x), count, size)
            for name, count in (("q", heads), ("k", kv_heads), ("v", kv_heads))
        )
        attended = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x += project("self_attn.o", attended.reshape(x.shape))
        normed = norm(x, own["post_attention_layernorm.weight"])
        hidden = jax.nn.silu(project("mlp.gate", normed)) * project("mlp.up", normed)
        return x + project("mlp.down", hidden), None

    table = weights["model.embed_tokens.weight"]
    hidden, _ = jax.lax.scan(layer, table[tokens], weights[LAYERS])
    logits = norm(hidden, weights["model.norm.weight"]) @ table.T
    return -optax.softmax_cross_entropy_with_integer_labels(logits[:-1], tokens[1:])


def train_for_fp8(directory, config, steps, learning_rate=1e-6):
    """Saves a random checkpoint in block-wise fp8, and yields float32 steps that start from it."""
    scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"}
    config = config | {"quantization_config": scheme | {"weight_block_size": [128, 128]}}
    jr.checkpoint.save_hf(directory, jr.export.fp8_blocks()(tiny.weights_of(config)), config=config)
    stored = jr.checkpoint.load_hf(directory)
    floats = {name: np.float32(x) for name, x in stored.items() if name.endswith(".weight")}
    for name in floats:
        if f"{name}_scale_inv" in stored:
            floats[name] *= np.kron(stored[f"{name}_scale_inv"], np.ones((128, 128), np.float32))
    batches = np.random.default_rng(0).integers(config["vocab_size"], size=(steps, 16))
    return train_on(batches, floats, config, jnp.float32, learning_rate)
