"""Small random checkpoints, for the tests that need many kinds of server."""

import numpy as np

import jaxrefit as jr
from tests.support import BF16

WIDTH = 256
EXPERTS = 4
OPTIONS = ("--skip-tokenizer-init",)
DENSE = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "vocab_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
}
MOE = DENSE | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "moe_intermediate_size": WIDTH,
    "num_experts": EXPERTS,
    "num_experts_per_tok": 2,
    "tie_word_embeddings": False,
}


def weights_of(config):
    width = config["hidden_size"]
    inner = config["intermediate_size"]
    layer = {f"self_attn.{x}_proj": (width, width) for x in "qkvo"}
    layer |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    blocks = ["mlp"]
    if "num_experts" in config:
        blocks = [f"mlp.experts.{n}" for n in range(EXPERTS)]
        layer["mlp.gate"] = (EXPERTS, width)
        layer |= {f"self_attn.{x}_norm": (config["head_dim"],) for x in "qk"}
    for block in blocks:
        layer |= {f"{block}.{x}_proj": (inner, width) for x in ("gate", "up")}
        layer[f"{block}.down_proj"] = (width, inner)

    shapes = {"model.embed_tokens": (config["vocab_size"], width), "model.norm": (width,)}
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = shapes["model.embed_tokens"]
    rng = np.random.default_rng(0)
    return {
        f"{name}.weight": rng.normal(len(shape) == 1, 0.05, shape).astype(BF16)
        for name, shape in shapes.items()
    }


def save(directory, config):
    weights = weights_of(config)
    jr.checkpoint.save_hf(directory, weights, config=config)
    return weights


def moved(weights, seed):
    """A copy in which a hundredth of the elements have other, finite values."""
    rng = np.random.default_rng(seed)
    return {
        name: np.where(rng.random(x.shape) < 0.01, x + rng.normal(0, 0.01, x.shape), x).astype(BF16)
        for name, x in weights.items()
    }


class Run:
    """A trainer that starts from some weights, which are its store's version 0."""

    def __init__(self, url, weights, relay=None):
        self.url = url
        self.versions = []
        self.publisher = jr.Publisher(url, relay=relay)
        self.publish(weights)

    def publish(self, weights=None):
        if weights is None:
            weights = moved(self.versions[-1], len(self.versions))
        self.versions.append(weights)
        return self.publisher.publish(weights).version


def generate(server, tokens=4, **options):
    body = {"model": "model", "prompt": [1, 2, 3], "max_tokens": tokens, "temperature": 0}
    return server.call("/v1/completions", body | {"ignore_eos": True} | options)
