"""The decoder's sizes, and reading them from a Hugging Face `config.json`. It needs no JAX."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

import jaxrefit as jr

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


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """The architecture. Fields are named as in a Hugging Face `config.json`."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10_000.0
    tie_word_embeddings: bool = False
    num_local_experts: int = 0  # Each is `intermediate_size` wide. With none, layers have one MLP.
    num_experts_per_tok: int = 0
    embedding_multiplier: float = 1.0
    attention_multiplier: float | None = None  # None is head_dim ** -0.5.
    residual_multiplier: float = 1.0
    logits_scaling: float = 1.0  # A divisor.

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.num_key_value_heads:
            raise jr.RefitError(
                f"num_attention_heads: expected a multiple of num_key_value_heads "
                f"({self.num_key_value_heads}), found {self.num_attention_heads}"
            )
        if self.head_dim % 2:
            raise jr.RefitError(
                f"head_dim: expected an even number, since positions rotate pairs of features, "
                f"found {self.head_dim}"
            )
        experts, chosen = self.num_local_experts, self.num_experts_per_tok
        if (experts or chosen) and not 1 <= chosen <= experts:
            raise jr.RefitError(
                f"num_experts_per_tok: expected at least 1 and at most num_local_experts "
                f"({experts}), found {chosen}"
            )


def read_architecture(directory: Path) -> DecoderConfig:
    """Reads `config.json`, and refuses any setting that the decoder would get wrong."""
    file = directory / "config.json"
    settings = read_json(file)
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


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise jr.RefitError(f"{file}: cannot read it as JSON: {error}") from None
    if not isinstance(content, dict):
        raise jr.RefitError(f"{file}: expected a JSON object, found {type(content).__name__}")
    return content
