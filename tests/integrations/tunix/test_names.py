"""Tunix's models under Hugging Face names, against Tunix's exporter and against transformers."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import qwix
from flax import nnx, traverse_util
from tunix.models.gemma3 import model as gemma3
from tunix.models.gemma3 import params_safetensors as gemma3_params
from tunix.models.gemma3.vision import SigLIPConfig
from tunix.models.gemma4 import model as gemma4
from tunix.models.gemma4 import params_safetensors as gemma4_params
from tunix.models.llama3 import model as llama3
from tunix.models.llama3 import params as llama3_params
from tunix.models.qwen2 import model as qwen2
from tunix.models.qwen2 import params as qwen2_params
from tunix.models.qwen3 import model as qwen3
from tunix.models.qwen3 import params as qwen3_params
from tunix.models.qwen3p5 import model as qwen3p5
from tunix.models.qwen3p5 import params as qwen3p5_params
from tunix.tests.test_common import ModelConfig as ToyConfig

import jaxrefit as jr
from jaxrefit import export as ex
from jaxrefit.integrations.tunix import to_hf
from tests.integrations.hf_logits import TOKENS, logits_in_transformers
from tests.support import assert_same_bits

# Tunix's Llama has a rope_theta of 1,000,000, whatever its config says.
# Heads times head_dim is the model's width, so a missed transpose would keep its shape.
SIZES = {"num_layers": 2, "embed_dim": 32, "hidden_dim": 48, "num_heads": 4, "head_dim": 8}
COMMON = SIZES | {"num_kv_heads": 2, "vocab_size": 40, "rope_theta": 1_000_000, "norm_eps": 1e-6}
GEMMA = gemma3.ModelConfig(
    **SIZES, num_kv_heads=2, num_embed=40, sliding_window_size=64, param_dtype=jnp.float32
)
HF = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "vocab_size": 40,
    "rope_theta": 1_000_000,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
TIED = {"tie_word_embeddings": True}
HF_GEMMA = TIED | {"model_type": "gemma3_text", "query_pre_attn_scalar": 8}
HF_MOE = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2}
CASES = {
    "llama": (llama3.Llama3, llama3.ModelConfig(**COMMON), {"model_type": "llama"}),
    "tied llama": (
        llama3.Llama3,
        llama3.ModelConfig(**COMMON, weight_tying=True),
        TIED | {"model_type": "llama"},
    ),
    "qwen2": (qwen2.Qwen2, qwen2.ModelConfig(**COMMON), {"model_type": "qwen2"}),
    "qwen3": (
        qwen3.Qwen3,
        qwen3.ModelConfig(**COMMON, use_tied_embedding=True),
        TIED | {"model_type": "qwen3"},
    ),
    "qwen3 moe": (
        qwen3.Qwen3,
        qwen3.ModelConfig(**COMMON, num_experts=4, num_experts_per_tok=2),
        HF_MOE | {"moe_intermediate_size": 48, "norm_topk_prob": True},
    ),
    "gemma3": (gemma3.Gemma3, GEMMA, HF_GEMMA),
    "gemma3 fused qkv": (
        gemma3.Gemma3,
        dataclasses.replace(GEMMA, num_kv_heads=4),
        HF_GEMMA | {"num_key_value_heads": 4},
    ),
}
LOCAL, GLOBAL = gemma4.AttentionType.LOCAL_SLIDING, gemma4.AttentionType.GLOBAL
GEMMA4 = gemma4.ModelConfig(
    **SIZES,
    num_kv_heads=2,
    num_embed=40,
    sliding_window_size=64,
    global_key_size=16,
    attention_pattern=(LOCAL, GLOBAL),
)
HF_GEMMA4 = TIED | {
    "model_type": "gemma4_text",
    "layer_types": ["sliding_attention", "full_attention"],
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 40,
    "final_logit_softcapping": 30.0,
}
LINEAR_ATTENTION = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
NEWER = {
    "gemma4 with shared keys and per-layer inputs": (
        gemma4.Gemma4,
        dataclasses.replace(GEMMA4, num_layers=4, frac_shared_layers=0.5, per_layer_input_dim=8),
        HF_GEMMA4
        | {
            "num_hidden_layers": 4,
            "layer_types": HF_GEMMA4["layer_types"] * 2,
            "num_kv_shared_layers": 2,
            "hidden_size_per_layer_input": 8,
        },
    ),
    "gemma4 moe": (
        gemma4.Gemma4,
        dataclasses.replace(
            GEMMA4,
            k_eq_v_global=True,
            num_global_kv_heads=1,
            enable_moe=True,
            num_experts=4,
            num_experts_per_tok=2,
            expert_dim=16,
            moe_dense_hidden_dim=48,
        ),
        HF_GEMMA4
        | {
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 16,
        },
    ),
    "qwen3.5": (
        qwen3p5.Qwen3p5,
        qwen3p5.ModelConfig(
            **COMMON,
            **LINEAR_ATTENTION,
            full_attention_interval=2,
            dtype=jnp.float32,
            param_dtype=jnp.float32,
        ),
        LINEAR_ATTENTION
        | {"model_type": "qwen3_5_text", "layer_types": ["linear_attention", "full_attention"]},
    ),
}
MODELS = CASES | NEWER
ADAPTED = ("llama", "gemma3", "gemma4 with shared keys and per-layer inputs", "qwen3.5")
EXPORTERS = {llama3.Llama3: llama3_params, qwen2.Qwen2: qwen2_params, qwen3.Qwen3: qwen3_params}


def randomized(model):
    """Norms, biases and adapters start out constant, which would hide a wrong name."""
    rng = np.random.default_rng(0)
    state = nnx.state(model, nnx.Param)
    nnx.update(
        model, jax.tree.map(lambda x: jnp.array(rng.normal(0, 0.3, x.shape), x.dtype), state)
    )
    return model


def build(name):
    kind, config, _ = MODELS[name]
    return randomized(nnx.eval_shape(lambda: kind(config, rngs=nnx.Rngs(0))))


def with_adapters(model):
    provider = qwix.LoraProvider(
        module_path=".*(_proj|_proj_.*|_einsum|per_layer_input_gate)", rank=2, alpha=3.0
    )
    inputs = model.get_model_input()
    return randomized(qwix.apply_lora_to_model(model, provider, **inputs, rngs=nnx.Rngs(1)))


def flat(tensors):
    return traverse_util.flatten_dict(tensors, sep=".")


@pytest.mark.parametrize("name", CASES)
def test_the_tensors_are_those_of_tunixs_own_exporter(name):
    model = build(name)
    if isinstance(model, gemma3.Gemma3):
        variant = gemma3.HfVariant.CAUSAL_LM
        expected = gemma3_params.export_to_hf_state_dict(model, model.config, hf_variant=variant)
    else:
        expected = EXPORTERS[type(model)].export_to_hf_state_dict(model, model.config)
    assert_same_bits(flat(jax.jit(to_hf(model))(nnx.state(model))), expected)
    shapes = flat(to_hf(model.config)(nnx.eval_shape(lambda: model)))
    assert {k: x.shape for k, x in shapes.items()} == {k: x.shape for k, x in expected.items()}


@pytest.mark.parametrize("variant", [None, gemma3.HfVariant.CONDITIONAL_GENERATION])
def test_so_are_those_of_gemmas_vision_tower(variant):
    vision = SigLIPConfig(image_height=28, image_width=28, width=16, depth=2, mlp_dim=8)
    config = dataclasses.replace(GEMMA, vision_config=vision)
    model = randomized(nnx.eval_shape(lambda: gemma3.Gemma3(config, rngs=nnx.Rngs(0))))
    theirs = variant or gemma3.HfVariant.CONDITIONAL_GENERATION_LEGACY
    expected = gemma3_params.export_to_hf_state_dict(model, config, hf_variant=theirs)
    assert_same_bits(flat(jax.jit(to_hf(model, hf_variant=variant))(model)), expected)


@pytest.mark.parametrize("name", NEWER)
def test_a_newer_family_keeps_the_names_that_it_was_loaded_by(name, tmp_path):
    model = build(name)
    loader = qwen3p5_params if name == "qwen3.5" else gemma4_params
    variant = loader.HfVariant.CONDITIONAL_GENERATION
    tensors = flat(jax.jit(to_hf(model, hf_variant=variant))(nnx.state(model)))
    assert "model.language_model.norm.weight" in tensors
    jr.checkpoint.save_hf(tmp_path / "model", tensors)
    loaded = loader.create_model_from_safe_tensors(str(tmp_path / "model"), model.config)
    assert_same_bits(flat(jax.jit(to_hf(loaded))(nnx.state(loaded))), tensors)

    shapes = flat(to_hf(model.config, hf_variant=variant)(nnx.eval_shape(lambda: model)))
    assert {k: x.shape for k, x in shapes.items()} == {k: x.shape for k, x in tensors.items()}
    with pytest.raises(jr.MismatchError, match=r"final_norm.\w+: is not in the given weights"):
        ex.chain(ex.rename({"final_norm.*": None}), to_hf(model))(model)
    with pytest.raises(jr.MismatchError, match="the shapes are not those of"):
        to_hf(dataclasses.replace(model.config, num_heads=8))(model)


def test_gemma4s_towers_have_the_tensors_of_tunixs_own_exporter():
    vision = gemma4.vision.VisionEncoderConfig(
        d_model=16, num_layers=1, num_heads=2, ffw_hidden=8, use_clipped_linears=True
    )
    audio = gemma4.audio.ConformerConfig(num_layers=1, model_dims=16, lm_model_dims=16)
    config = dataclasses.replace(GEMMA4, vision_encoder=vision, audio_encoder=audio)
    model = nnx.eval_shape(lambda: gemma4.Gemma4(config, rngs=nnx.Rngs(0), text_only=False))
    model = randomized(model)
    variant = gemma4.HfVariant.CONDITIONAL_GENERATION
    expected = gemma4_params.export_to_hf_state_dict(model, config, hf_variant=variant)
    assert_same_bits(flat(jax.jit(to_hf(model))(nnx.state(model, nnx.Param))), expected)


def test_transformers_gives_tunixs_logits(tmp_path):
    models = {name: (build(name), MODELS[name][2], None) for name in MODELS}
    models |= {f"{x} lora": (with_adapters(build(x)), MODELS[x][2], 3.0) for x in ADAPTED}
    exported = {
        name: (HF | config, jax.jit(to_hf(model, lora_alpha=alpha))(nnx.state(model)))
        for name, (model, config, alpha) in models.items()
    }
    theirs = logits_in_transformers(exported, tmp_path)
    batch, length = TOKENS.shape
    positions = np.tile(np.arange(length), (batch, 1))
    mask = np.tile(np.tri(length, dtype=bool), (batch, 1, 1))
    for name, (model, *_) in models.items():
        ours, _ = nnx.jit(lambda m: m(jnp.array(TOKENS), jnp.array(positions), None, mask))(model)
        assert np.std(theirs[name]) > 0.1
        np.testing.assert_allclose(ours, theirs[name], atol=2e-4, err_msg=name)


def test_a_leaf_that_only_one_side_has_is_named():
    model = build("llama")
    with pytest.raises(jr.MismatchError, match=r"lm_head.w: has no Hugging Face name"):
        to_hf(CASES["tied llama"][1])(model)
    with pytest.raises(jr.MismatchError, match=r"final_norm.w: is not in the given weights"):
        ex.chain(ex.rename({"final_norm.w": None}), to_hf(model))(model)
    with pytest.raises(jr.MismatchError, match=r"mlp.gate_proj: expected 8 slices"):
        to_hf(dataclasses.replace(CASES["qwen3 moe"][1], num_experts=8))(build("qwen3 moe"))


def test_adapters_need_their_alpha_and_alpha_needs_adapters():
    model = build("llama")
    with pytest.raises(jr.InputError, match=r"has a LoRA adapter. Pass the alpha"):
        to_hf(model)(with_adapters(model))
    with pytest.raises(jr.InputError, match="no Qwix adapter"):
        to_hf(model, lora_alpha=2)(model)
    with pytest.raises(jr.InputError, match="lora_alpha: expected a number"):
        to_hf(model, lora_alpha="2")


def test_an_unknown_family_is_named():
    with pytest.raises(jr.InputError, match=r"'gemma4'\], found tunix.tests.test_common.ModelConf"):
        to_hf(ToyConfig())
    with pytest.raises(jr.InputError, match="llama3, which has no variants"):
        to_hf(CASES["llama"][1], hf_variant=gemma3.HfVariant.CAUSAL_LM)
