"""Reads a Hugging Face Llama or Granite MoE directory: its `config.json` and its safetensors."""

import contextlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from flax import nnx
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
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_FLOATS = ("BF16", "F16", "F32")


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
    model = abstract_decoder(read_architecture(directory), mesh, dtype)
    names = _THEIR_NAMES | (_THEIR_EXPERT_NAMES if model.config.num_local_experts else {})
    flat = nnx.to_flat_state(nnx.state(model))
    variables = {_their_name(path, names): (path, variable) for path, variable in flat}
    with _open_tensors(directory) as files:
        if model.config.tie_word_embeddings and _HEAD in files:
            if _EMBEDDING in files:
                _check_tie(directory, files)
                del files[_HEAD]
            else:
                variables[_HEAD] = variables.pop(_EMBEDDING)
        _check_names(directory, expected=set(variables), found=set(files))
        for tensor, (path, variable) in variables.items():
            shape = variable.shape
            shape = (*shape[:-2], shape[-1], shape[-2]) if _is_transposed(path) else shape
            header = files[tensor].get_slice(tensor)
            if tuple(header.get_shape()) != shape or header.get_dtype() not in _FLOATS:
                raise jr.RefitError(
                    f"{directory}: {tensor}: expected shape {shape}, as config.json implies, in "
                    f"one of {', '.join(_FLOATS)}; found {tuple(header.get_shape())} in "
                    f"{header.get_dtype()}"
                )
        for tensor, (path, variable) in variables.items():
            values = files[tensor].get_tensor(tensor)
            values = np.ascontiguousarray(values.mT if _is_transposed(path) else values, dtype)
            variable.set_value(jax.device_put(values, variable.get_value().sharding))
    return model


def _is_transposed(path: tuple[Any, ...]) -> bool:
    return path[-1] == "kernel" and path[-2] != "gate_up_proj"


def _their_name(path: tuple[Any, ...], names: dict[str, str]) -> str:
    if path[0] == "head":
        return _HEAD
    return ".".join(["model", *(names.get(key, str(key)) for key in path[:-1]), "weight"])


@contextlib.contextmanager
def _open_tensors(directory: Path) -> Iterator[dict[str, Any]]:
    """Maps the name of each tensor to the open file that holds it."""
    single, index = directory / "model.safetensors", directory / "model.safetensors.index.json"
    if single.exists():
        paths = [single]
    elif index.exists():
        listed = _read_json(index).get("weight_map")
        if not isinstance(listed, dict):
            raise jr.RefitError(f"{index}: weight_map: expected a mapping, found {listed!r}")
        paths = sorted({directory / str(file) for file in listed.values()})
    else:
        raise jr.RefitError(f"{directory}: expected {single.name} or {index.name}, found neither")

    with contextlib.ExitStack() as stack:
        files: dict[str, Any] = {}
        for path in paths:
            try:
                file = stack.enter_context(safetensors.safe_open(path, framework="numpy"))
            except (OSError, safetensors.SafetensorError) as error:
                raise jr.RefitError(f"{path}: {error}. Copy or download it again.") from None
            for tensor in file.keys():  # noqa: SIM118 (The file is not iterable.)
                if tensor in files:
                    raise jr.RefitError(f"{path}: {tensor}: an earlier shard holds it too")
                # Older exports carry this table, which follows from rope_theta and is no weight.
                if not tensor.endswith(".rotary_emb.inv_freq"):
                    files[tensor] = file
        yield files


def _check_tie(directory: Path, files: dict[str, Any]) -> None:
    head, embedding = (files[name].get_tensor(name) for name in (_HEAD, _EMBEDDING))
    if not np.array_equal(head, embedding):
        raise jr.RefitError(
            f"{directory}: config.json ties {_HEAD} to {_EMBEDDING}, but the two differ. "
            f"Set tie_word_embeddings to false to load both."
        )


def _check_names(directory: Path, *, expected: set[str], found: set[str]) -> None:
    problems = []
    for label, names in (("missing", expected - found), ("unexpected", found - expected)):
        if names:
            more = f" and {len(names) - 5} more" if len(names) > 5 else ""
            problems.append(f"{label} {', '.join(sorted(names)[:5])}{more}")
    if problems:
        raise jr.RefitError(
            f"{directory}: the tensors do not match config.json: {'; '.join(problems)}"
        )


def _read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise jr.RefitError(f"{file}: cannot read it as JSON: {error}") from None
    if not isinstance(content, dict):
        raise jr.RefitError(f"{file}: expected a JSON object, found {type(content).__name__}")
    return content
