"""Reads a Hugging Face Llama or Granite MoE directory: its `config.json` and its safetensors."""

import json
import math
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

import jaxrefit as jr

from .decoder import Decoder, DecoderConfig
from .hub import model_directory
from .layout import abstract_decoder

# Settings that change what a model computes, each with the one value that the decoder implements.
_FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "attention_dropout": 0.0,
    "mlp_bias": False,
    "partial_rotary_factor": 1.0,
    "rope_interleaved": False,
    "rope_scaling": None,
    "rope_parameters.rope_type": "default",
    "rope_parameters.type": "default",
    "rope_parameters.partial_rotary_factor": 1.0,
    "sliding_window": None,
    "quantization_config": None,
    "auto_map": None,
}
_EXPERT_COUNTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
_MULTIPLIERS = (
    "embedding_multiplier",
    "attention_multiplier",
    "residual_multiplier",
    "logits_scaling",
)
_THEIR_NAMES = {
    "embed": "embed_tokens",
    "head": "lm_head",
    "attn": "self_attn",
    "attn_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
}
_THEIR_EXPERT_NAMES = {
    "mlp": "block_sparse_moe",
    "router": "router.layer",
    "gate_up_proj": "input_linear",
    "down_proj": "output_linear",
}


def read_architecture(directory: Path) -> DecoderConfig:
    """Reads `config.json`, and refuses any setting that the decoder would get wrong."""
    file = directory / "config.json"
    settings = _read_json(file)
    rope = settings.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise jr.RefitError(f"{file}: rope_parameters: expected a mapping, found {rope!r}")
    settings |= {f"rope_parameters.{key}": value for key, value in rope.items()}
    if (family := settings.get("model_type")) not in ("llama", "granitemoe"):
        raise jr.RefitError(
            f'{file}: model_type: the decoder implements only "llama" and "granitemoe", '
            f"found {json.dumps(family)}. Use such a model, or extend the decoder."
        )
    for key, implemented in _FIXED.items():
        found = settings.get(key, implemented)
        if found != implemented:
            raise jr.RefitError(
                f"{file}: {key}: the decoder implements only {json.dumps(implemented)}, "
                f"found {json.dumps(found)}. Use another model, or extend the decoder."
            )

    def number(key: str, default: float | None = None, *, whole: bool = True) -> Any:
        value: Any = default if settings.get(key) is None else settings[key]
        if type(value) not in ((int,) if whole else (int, float)) or not 0 < value < math.inf:
            kind = "integer" if whole else "number"
            raise jr.RefitError(
                f"{file}: {key}: expected a positive {kind}, found {json.dumps(value)}"
            )
        return value

    tied = settings.get("tie_word_embeddings", False)
    if not isinstance(tied, bool):
        raise jr.RefitError(f"{file}: tie_word_embeddings: expected true or false, found {tied!r}")
    hidden, heads = number("hidden_size"), number("num_attention_heads")
    theta = number("rope_theta", 10_000.0, whole=False)  # Where transformers 4 keeps it.
    fields = {
        "vocab_size": number("vocab_size"),
        "hidden_size": hidden,
        "intermediate_size": number("intermediate_size"),
        "num_hidden_layers": number("num_hidden_layers"),
        "num_attention_heads": heads,
        "num_key_value_heads": number("num_key_value_heads", heads),
        "head_dim": number("head_dim", hidden // heads),
        "rms_norm_eps": number("rms_norm_eps", 1e-6, whole=False),
        "rope_theta": float(number("rope_parameters.rope_theta", theta, whole=False)),
    }
    if family == "granitemoe":  # With the defaults of transformers.
        fields |= {key: number(key, default) for key, default in _EXPERT_COUNTS.items()}
        fields |= {key: float(number(key, 1.0, whole=False)) for key in _MULTIPLIERS}
    try:
        return DecoderConfig(**fields, tie_word_embeddings=tied)
    except jr.RefitError as error:
        raise jr.RefitError(f"{file}: {error}") from None


def read_eos_ids(directory: Path) -> tuple[int, ...]:
    """Returns the tokens that end a completion, from `generation_config.json` or `config.json`."""
    for file in (directory / "generation_config.json", directory / "config.json"):
        found = _read_json(file).get("eos_token_id") if file.exists() else None
        if found is not None:
            ids = tuple(found) if isinstance(found, list) else (found,)
            if any(type(token) is not int for token in ids):
                raise jr.RefitError(f"{file}: eos_token_id: expected token ids, found {found!r}")
            return ids
    return ()


def load_decoder(name: str | Path, mesh: Mesh, dtype: DTypeLike = jnp.float32) -> Decoder:
    """Loads a hub model or a local directory onto `mesh`, with its weights cast to `dtype`.

    Every name, shape and dtype is checked first. Then the tensors are read one at a time.
    """
    directory = model_directory(name)
    config = read_architecture(directory)
    renamed = _THEIR_NAMES | (_THEIR_EXPERT_NAMES if config.num_local_experts else {})

    def their_tensor(path: str) -> Any:
        *modules, leaf = path.split(".")
        prefix = [] if modules == ["head"] else ["model"]
        name = ".".join([*prefix, *(renamed.get(key, key) for key in modules), "weight"])
        transpose = leaf == "kernel" and modules[-1] != "gate_up_proj"
        return jr.checkpoint.HFTensor(name, transpose=transpose)

    return jr.checkpoint.load_hf(
        directory,
        abstract_decoder(config, mesh, dtype),
        names=their_tensor,
        cast=True,
        # Older exports carry this table, which follows from rope_theta and is no weight.
        ignore=r"\.rotary_emb\.inv_freq$",
    )


def _read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise jr.RefitError(f"{file}: cannot read it as JSON: {error}") from None
    if not isinstance(content, dict):
        raise jr.RefitError(f"{file}: expected a JSON object, found {type(content).__name__}")
    return content
