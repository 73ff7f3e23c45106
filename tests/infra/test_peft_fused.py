"""Fused projections and packed experts in PEFT's directories."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

import jaxrefit as jr
from tests.compiling import cheap_module  # noqa: F401
from tests.infra.test_peft import write
from tests.infra.zoo import linear, normal, trained

GOLDEN = Path(__file__).parents[1] / "golden"
WIDTHS = {"q": 8, "k": 2, "v": 2}  # Three equal shares would divide these too.
FACTORS = {name: (normal(2, 6, seed=ord(name)), normal(n, 2)) for name, n in WIDTHS.items()}
KERNEL = normal(6, 12)


class Experts(nnx.Module):
    def __init__(self, gate=None, up=None, down=None):
        for name, value in {"gate": gate, "up": up, "down": down}.items():
            setattr(self, name, nnx.Param(jnp.zeros((2, 2, 2)) if value is None else value))


class GptOssExperts(Experts):
    pass


for weight in ("gate", "up", "down"):
    jr.register_layer(Experts, weight=weight, axes="bio")


def packed(path):
    return "model.layers.0.mlp.experts." + ("down_proj" if path == "down" else "gate_up_proj")


def write_qkv(directory, adapted):
    """Returns the kernel with these adapters folded in."""
    tensors = {}
    updates = []
    for name, (a, b) in FACTORS.items():
        updates.append(b @ a * (name in adapted))
        if name in adapted:
            tensors |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
    write(directory, tensors, lora_alpha=2)
    return KERNEL + np.concatenate(updates).T


@pytest.mark.parametrize("adapted", ["qkv", "qv", "q", "v"])
def test_the_file_tells_the_widths_of_unequal_projections_and_saving_keeps_them(tmp_path, adapted):
    expected = write_qkv(tmp_path, adapted)
    model = jr.load_peft_adapter(tmp_path, linear(KERNEL), rename=lambda _: list(WIDTHS))
    np.testing.assert_allclose(model.kernel[...], expected, atol=1e-5)
    if len(adapted) == 1:
        with pytest.raises(jr.InputError, match="mapping from names to widths"):
            jr.save_peft_adapter(tmp_path / "again", model, rename=lambda _: list(WIDTHS))
        return
    jr.save_peft_adapter(tmp_path / "again", model, rename=lambda _: list(WIDTHS))
    saved = load_file(tmp_path / "again/adapter_model.safetensors")
    assert {x: len(saved[f"base_model.model.{x}.lora_B.weight"]) for x in WIDTHS} == WIDTHS


def test_widths_that_a_file_cannot_tell_come_from_rename(tmp_path):
    expected = write_qkv(tmp_path, "k")
    with pytest.raises(jr.MismatchError, match="mapping from names to widths"):
        jr.load_peft_adapter(tmp_path, linear(KERNEL), rename=lambda _: list(WIDTHS))
    with pytest.raises(jr.InputError, match="add up to its 12 outputs"):
        jr.load_peft_adapter(tmp_path, linear(KERNEL), rename=lambda _: WIDTHS | {"q": 7})
    model = jr.load_peft_adapter(tmp_path, linear(KERNEL), rename=lambda _: WIDTHS)
    np.testing.assert_allclose(model.kernel[...], expected, atol=1e-5)

    fresh = jr.apply_lora_to_layers(linear(KERNEL), lora_rank=2)
    jr.save_peft_adapter(tmp_path / "fresh", fresh, rename=lambda _: WIDTHS)
    saved = load_file(tmp_path / "fresh/adapter_model.safetensors")
    assert {x: len(saved[f"base_model.model.{x}.lora_B.weight"]) for x in WIDTHS} == WIDTHS


@pytest.mark.parametrize(
    ("kind", "config", "options", "gate"),
    [
        (Experts, {}, {}, [1, 2]),
        (Experts, {}, {"interleaved": True}, [1, 3]),
        (GptOssExperts, {}, {}, [1, 3]),
        (GptOssExperts, {}, {"interleaved": False}, [1, 2]),
        (Experts, {"base_model_name_or_path": "openai/gpt-oss-20b"}, {}, [1, 3]),
        (Experts, {"auto_mapping": {"base_model_class": "GptOssForCausalLM"}}, {}, [1, 3]),
    ],
)
def test_gate_and_up_take_turns_in_gpt_oss_alone(tmp_path, kind, config, options, gate):
    module = packed("gate").rpartition(".")[0]
    tensors = {
        f"{module}.lora_A.weight": np.ones((2, 2), np.float32),
        f"{module}.lora_B.weight": np.float32([[1, 1], [2, 2], [3, 3], [4, 4]]),
    }
    write(tmp_path, tensors, r=1, lora_alpha=1, target_parameters=["gate_up_proj"], **config)
    model = jr.load_peft_adapter(tmp_path, kind(), rename=packed, **options)
    assert model.gate[...].tolist() == [[gate] * 2] * 2


def test_the_golden_directories_of_packed_experts_open():
    def einsum():
        zeros = nnx.initializers.zeros
        return nnx.Einsum("eti,eio->eto", (2, 2, 2), kernel_init=zeros, rngs=nnx.Rngs(0))

    values = {"gate": 1, "up": 2, "down": 3}
    base = nnx.Dict(experts=nnx.Dict({f"{name}_proj": einsum() for name in values}))
    first = jr.load_peft_adapter(GOLDEN / "adapter-1-experts", base)
    second = jr.load_peft_adapter(
        GOLDEN / "adapter-2", Experts(), rename=lambda x: packed(x).partition("mlp.")[2]
    )
    for name, value in values.items():
        assert (first.experts[f"{name}_proj"].kernel[...] == value).all()
        assert (getattr(second, name)[...] == value).all()


@pytest.mark.oracle
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", ["GptOss", "Qwen3Moe"])
def test_packed_experts_cross_both_ways(tmp_path, family):
    import peft
    import torch
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "moe_intermediate_size": 16, "head_dim": 8}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2}
    config = getattr(transformers, f"{family}Config")(vocab_size=32, **sizes, **counts, **experts)

    def make():
        torch.manual_seed(0)
        return getattr(transformers, f"{family}ForCausalLM")(config)

    def kernels(model):
        found = model.model.layers[0].mlp.experts
        both, down = (jnp.array(x.detach().numpy()) for x in (found.gate_up_proj, found.down_proj))
        if family == "GptOss":
            return both[..., ::2], both[..., 1::2], down
        return *jnp.split(both.mT, 2, -1), down.mT

    def assert_agree(ours, theirs):
        for name, expected in zip(("gate", "up", "down"), kernels(theirs), strict=True):
            np.testing.assert_allclose(getattr(ours, name)[...], expected, atol=1e-5)

    base = Experts(*kernels(make()))
    ours = trained(jr.apply_lora_to_layers(base, lora_rank=2))
    jr.save_peft_adapter(tmp_path / "ours", ours, rename=packed, base_model=family)
    assert_agree(ours, peft.PeftModel.from_pretrained(make(), tmp_path / "ours").merge_and_unload())

    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    options = peft.LoraConfig(r=2, target_modules=[], target_parameters=targets)
    options.init_lora_weights = False
    theirs = peft.get_peft_model(make(), options)
    theirs.save_pretrained(tmp_path / "theirs")
    ours = jr.load_peft_adapter(tmp_path / "theirs", base, rename=packed)
    assert_agree(ours, theirs.merge_and_unload())


def test_separate_layers_are_nested_in_the_order_of_transformers(tmp_path):
    shapes = {"down_proj": (2, 3, 4), "gate_up_proj": (2, 4, 6)}
    layers = {k: nnx.Einsum("eti,eio->eto", shape, rngs=nnx.Rngs(0)) for k, shape in shapes.items()}
    model = jr.apply_lora_to_layers(nnx.Dict(experts=nnx.Dict(layers)), lora_rank=1)
    jr.save_peft_adapter(tmp_path, model)
    saved = load_file(tmp_path / "adapter_model.safetensors")
    assert len(saved["base_model.model.experts.base_layer.lora_B.weight"]) == 6
    assert len(saved["base_model.model.experts.lora_B.weight"]) == 4
