"""The Hugging Face names of the weights of Tunix's models."""

import functools
import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxrefit as jr
from jaxrefit import export as ex
from jaxrefit.integrations.frameworks import require
from jaxrefit.integrations.hf_names import Row, Table, by_name, nested_under, to_tensors
from jaxrefit.integrations.tunix.manifests import Manifest

_FAMILIES = ("llama3", "qwen2", "qwen3", "qwen3p5", "gemma3", "gemma4")
_WITH_VARIANTS = ("qwen3p5", "gemma3", "gemma4")
_MLP = {
    f"mlp.{name}.kernel": Row(f"mlp.{name}.weight", "io")
    for name in ("gate_proj", "up_proj", "down_proj")
}

# The prefixes of Gemma 3's text and vision tensors, for each value of Tunix's HfVariant.
_GEMMA_PREFIXES = {
    "CAUSAL_LM": ("model.", None),
    "CONDITIONAL_GENERATION": ("model.language_model.", "model."),
    "CONDITIONAL_GENERATION_LEGACY": ("language_model.model.", ""),
}


def to_hf(
    model: Any, *, lora_alpha: float | None = None, hf_variant: Any = None
) -> Callable[[Any], Any]:
    """Returns the transform from a Tunix model's weights to its Hugging Face tensors.

    It knows Llama 3, Qwen2, Qwen3, Qwen3-MoE, Qwen3.5, Gemma 3 and Gemma 4. A tied head is left
    out, as it is in a Hugging Face checkpoint.

    Args:
        model: The model or its ``ModelConfig``. Only the config is kept.
        lora_alpha: The ``alpha`` of Qwix's LoRA provider, which the weights do not record. With
            it, the adapters are added into the weights that they adapt.
        hf_variant: For Gemma and Qwen3.5, the ``HfVariant`` that decides the prefixes. By default
            Gemma 4 and Qwen3.5 keep those of the checkpoint that they were loaded from. Otherwise
            they are a causal language model's, unless the model has a vision or an audio tower.
    """
    require("tunix")
    config = getattr(model, "config", model)
    homes = [kind.__module__ for kind in type(config).__mro__]
    packages = [home.rpartition(".")[0] for home in homes]
    family = next((name for name in _FAMILIES if f"tunix.models.{name}" in packages), None)
    if family is None:
        raise jr.InputError(
            f"to_hf: expected a model or a config of one of Tunix's {list(_FAMILIES)}, found "
            f"{homes[0]}.{type(config).__name__}. Map other models with jaxrefit.export."
        )
    if hf_variant is not None and family not in _WITH_VARIANTS:
        raise jr.InputError(f"hf_variant: expected None for {family}, which has no variants.")
    is_number = isinstance(lora_alpha, Real) and not isinstance(lora_alpha, bool)
    if lora_alpha is not None and not (is_number and math.isfinite(lora_alpha)):
        raise jr.InputError(f"lora_alpha: expected a number or None, found {lora_alpha!r:.80}.")

    rename: Callable[..., Any]
    if family in ("qwen3p5", "gemma4"):
        manifest = Manifest(config, family, hf_variant or getattr(model, "_hf_variant", None))
        rename = manifest.to_tensors
        axes = manifest.axes
    else:
        is_gemma = family == "gemma3"
        table = _gemma3(config, hf_variant) if is_gemma else _llama_or_qwen(config, family)
        rename = functools.partial(to_tensors, table=table)
        axes = _matrix_axes(table)

    def transform(weights: Any) -> Any:
        leaves = _fold_adapters(by_name(weights), axes, lora_alpha)
        return rename(leaves, model=f"Tunix's {family} with {config.num_layers} layers")

    return transform


def _llama_or_qwen(config: Any, family: str) -> Table:
    layer = {
        "input_layernorm.w": Row("input_layernorm.weight"),
        "post_attention_layernorm.w": Row("post_attention_layernorm.weight"),
        "attn.o_proj.w": Row("self_attn.o_proj.weight", "iio"),
    }
    layer |= {f"attn.{x}_proj.w": Row(f"self_attn.{x}_proj.weight", "ioo") for x in "qkv"}
    if family == "qwen2":
        layer |= {f"attn.{x}_bias": Row(f"self_attn.{x}_proj.bias") for x in "qkv"}
    if family == "qwen3":
        layer |= {f"attn.{x}_norm.w": Row(f"self_attn.{x}_norm.weight") for x in "qk"}
    if family == "qwen3" and config.num_experts:
        layer["mlp.router.kernel"] = Row("mlp.gate.weight", "io")
        for name in ("gate_proj", "up_proj", "down_proj"):
            experts = [f"mlp.experts.{n}.{name}.weight" for n in range(config.num_experts)]
            layer[f"mlp.{name}"] = Row(experts, "io")
    else:
        layer |= _MLP
    table = {
        "embedder.input_embedding": Row("model.embed_tokens.weight"),
        "final_norm.w": Row("model.norm.weight"),
    }
    if not (config.weight_tying if family == "llama3" else config.use_tied_embedding):
        table["lm_head.w"] = Row("lm_head.weight", "io")
    for n in range(config.num_layers):
        table |= nested_under(f"layers.{n}.", f"model.layers.{n}.", layer)
    return table


def _gemma3(config: Any, variant: Any) -> Table:
    has_vision = config.vision_config is not None
    choices = [name for name, (_, vision) in _GEMMA_PREFIXES.items() if vision is not None]
    default = "CONDITIONAL_GENERATION_LEGACY" if has_vision else "CAUSAL_LM"
    name = default if variant is None else getattr(variant, "name", "")
    if name not in (choices if has_vision else _GEMMA_PREFIXES):
        raise jr.InputError(
            f"hf_variant: expected an HfVariant, and with a vision tower one of {choices}, found "
            f"{variant!r:.80}."
        )
    text_prefix, vision_prefix = _GEMMA_PREFIXES[name]
    layer = _MLP | {
        "pre_attention_norm.scale": Row("input_layernorm.weight"),
        "post_attention_norm.scale": Row("post_attention_layernorm.weight"),
        "pre_ffw_norm.scale": Row("pre_feedforward_layernorm.weight"),
        "post_ffw_norm.scale": Row("post_feedforward_layernorm.weight"),
        "attn._query_norm.scale": Row("self_attn.q_norm.weight"),
        "attn._key_norm.scale": Row("self_attn.k_norm.weight"),
        "attn.attn_vec_einsum.w": Row("self_attn.o_proj.weight", "iio"),
    }
    q, k, v = (f"self_attn.{x}_proj.weight" for x in "qkv")
    if config.num_heads == config.num_kv_heads:
        layer["attn.qkv_einsum.w"] = Row([q, k, v], "oio")
    else:
        layer |= {"attn.q_einsum.w": Row(q, "oio"), "attn.kv_einsum.w": Row([k, v], "oio")}
    table = {
        "embedder.input_embedding": Row(f"{text_prefix}embed_tokens.weight"),
        "final_norm.scale": Row(f"{text_prefix}norm.weight"),
    }
    for n in range(config.num_layers):
        table |= nested_under(f"layers.{n}.", f"{text_prefix}layers.{n}.", layer)
    if has_vision:
        table |= nested_under("", vision_prefix or "", _gemma3_vision(config.vision_config.depth))
    return table


def _gemma3_vision(depth: int) -> Table:
    linears = {
        "attn.query_proj": "self_attn.q_proj",
        "attn.key_proj": "self_attn.k_proj",
        "attn.value_proj": "self_attn.v_proj",
        "attn.out_proj": "self_attn.out_proj",
        "mlp.fc1": "mlp.fc1",
        "mlp.fc2": "mlp.fc2",
    }
    norms = {"ln1": "layer_norm1", "ln2": "layer_norm2"}
    block = {f"{ours}.kernel": Row(f"{theirs}.weight", "io") for ours, theirs in linears.items()}
    block |= {f"{ours}.scale": Row(f"{theirs}.weight") for ours, theirs in norms.items()}
    block |= {f"{ours}.bias": Row(f"{theirs}.bias") for ours, theirs in (linears | norms).items()}
    tower = {
        "embedding.kernel": Row(
            "embeddings.patch_embedding.weight", edit=ex.transpose("*", (3, 2, 0, 1))
        ),
        "embedding.bias": Row("embeddings.patch_embedding.bias"),
        "pos_embedding": Row("embeddings.position_embedding.weight", "ooi"),
        "transformer.encoder_norm.scale": Row("post_layernorm.weight"),
        "transformer.encoder_norm.bias": Row("post_layernorm.bias"),
    }
    for n in range(depth):
        tower |= nested_under(f"transformer.blocks.{n}.", f"encoder.layers.{n}.", block)
    projector = {
        "mm_input_projection.w": Row("mm_input_projection_weight"),
        "mm_soft_embedding_norm.scale": Row("mm_soft_emb_norm.weight"),
    }
    table = nested_under("vision_encoder.siglip_encoder.", "vision_tower.vision_model.", tower)
    return table | nested_under("embedder.", "multi_modal_projector.", projector)


def _matrix_axes(table: Table) -> dict[str, str]:
    """A leaf that holds several matrices has one more output axis than each of them."""
    axes = {}
    for name, row in table.items():
        if row.axes:
            axes[name] = row.axes if isinstance(row.names, str) else "o" + row.axes
    return axes


def _fold_adapters(
    leaves: dict[str, Any], axes: dict[str, str], alpha: float | None
) -> dict[str, Any]:
    """Qwix keeps an adapter beside its weight, as ``<weight>_lora_a`` and ``<weight>_lora_b``."""
    bases = [name.removesuffix("_lora_a") for name in leaves if name.endswith("_lora_a")]
    adapted = [name for name in bases if f"{name}_lora_b" in leaves]
    if alpha is None:
        if adapted:
            raise jr.InputError(
                f"to_hf: {adapted[0]} has a LoRA adapter. Pass the alpha of its provider as "
                "lora_alpha=, and the adapters are added into the weights."
            )
        return leaves
    if not adapted:
        raise jr.InputError("lora_alpha: the given weights have no Qwix adapter. Leave it out.")
    for name in adapted:
        if name in axes and name in leaves:  # Any other is reported as a leaf without a name.
            a = leaves.pop(f"{name}_lora_a")
            b = leaves.pop(f"{name}_lora_b")
            leaves[name] = _folded(leaves[name], a, b, axes[name], alpha)
    return leaves


def _folded(weight: Any, a: Any, b: Any, axes: str, alpha: float) -> Any:
    """``weight + a @ b * alpha / rank``, computed in float32 and rounded once.

    ``a`` has the weight's input axes and then the rank. ``b`` has the rank and then the outputs.
    """
    if isinstance(weight, jax.ShapeDtypeStruct):
        return weight
    order = [axis for letter in "io" for axis, found in enumerate(axes) if found == letter]
    rank = a.shape[-1]
    a, b = a.reshape(-1, rank).astype(jnp.float32), b.reshape(rank, -1).astype(jnp.float32)
    update = jnp.dot(a, b, precision="highest") * (alpha / rank)
    update = update.reshape([weight.shape[axis] for axis in order]).transpose(np.argsort(order))
    return (weight.astype(jnp.float32) + update).astype(weight.dtype)
