"""Reads a Hugging Face Llama or Granite MoE directory: its weights and its end tokens."""

from pathlib import Path
from typing import Any

import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

import jaxrefit as jr

from .architecture import read_architecture, read_json
from .decoder import Decoder
from .hub import model_directory
from .layout import abstract_decoder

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


def read_eos_ids(directory: Path) -> tuple[int, ...]:
    """Returns the tokens that end a completion, from `generation_config.json` or `config.json`."""
    for file in (directory / "generation_config.json", directory / "config.json"):
        found = read_json(file).get("eos_token_id") if file.exists() else None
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
