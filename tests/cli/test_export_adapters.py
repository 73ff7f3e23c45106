"""``jaxrefit export`` of a store that holds adapters alone."""

import json

import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

import jaxrefit as jr
from jaxrefit.cli import main

X = np.linspace(-1, 1, 16, dtype=np.float32)


@pytest.fixture(scope="module")
def base():
    sizes = {"q_proj": 8, "k_proj": 4, "v_proj": 4}
    return nnx.Dict({name: nnx.Linear(16, n, rngs=nnx.Rngs(n)) for name, n in sizes.items()})


def trained(model):
    rng = np.random.default_rng(0)
    for _, variable in nnx.to_flat_state(nnx.state(model, nnx.LoRAParam)):
        variable[...] = rng.normal(size=variable.shape).astype(np.float32)
    return model


@pytest.fixture
def export(tmp_path, capsys):
    def export(*options, status=0):
        assert main(["export", str(tmp_path / "store"), str(tmp_path / "out"), *options]) == status
        return "".join(capsys.readouterr())

    return export


def publish(tmp_path, weights, *transforms):
    export = jr.export.chain(*transforms) if transforms else None
    with jr.Publisher(tmp_path / "store", export=export) as publisher:
        publisher.publish(weights)


def test_it_writes_what_save_peft_adapter_does(base, export, tmp_path):
    model = jr.apply_lora_to_layers(base, lora_rank=2, lora_alpha=6, lora_pattern="[kv]_proj")
    model = trained(
        jr.apply_lora_to_layers(model, lora_rank=4, lora_alpha=2, lora_pattern="q_proj")
    )
    publish(tmp_path, model, jr.export.adapters())
    assert "as a PEFT adapter" in export()

    jr.save_peft_adapter(tmp_path / "direct", model)
    ours, theirs = (
        load_file(tmp_path / x / "adapter_model.safetensors") for x in ("out", "direct")
    )
    np.testing.assert_equal(ours, theirs)
    loaded = jr.load_peft_adapter(tmp_path / "out", base)
    for name in ("q_proj", "k_proj"):
        np.testing.assert_array_equal(loaded[name](X), model[name](X))

    assert "--overwrite" in export(status=2)
    assert "Leave it out" in export("--overwrite", "--lora-alpha=3", status=2)
    export("--overwrite", "--dtype=float16")
    narrowed = load_file(tmp_path / "out" / "adapter_model.safetensors")
    np.testing.assert_equal(narrowed, {name: x.astype(np.float16) for name, x in ours.items()})


def test_plain_arrays_under_pefts_names_need_an_alpha(export, tmp_path):
    a = np.ones((2, 16), np.float32)
    publish(
        tmp_path, {"base_model.model.up.lora_A.weight": a, "base_model.model.up.lora_B.weight": a.T}
    )
    assert "--lora-alpha" in export(status=2)
    assert not (tmp_path / "out").exists()
    export("--lora-alpha=8")
    config = json.loads((tmp_path / "out" / "adapter_config.json").read_text())
    assert (config["target_modules"], config["r"], config["lora_alpha"]) == (["up"], 2, 8)


@pytest.mark.parametrize(
    ("tensors", "reason"),
    [
        ({"up.lora.lora_a": (3, 16, 2), "up.lora.lora_b": (3, 2, 16)}, "export.unstack"),
        ({"up.lora_A.weight": (16, 2), "up.lora_B.weight": (2, 8)}, "Transpose"),
        ({"up.lora.magnitude_offset": (16,)}, "save_peft_adapter"),
        ({"embed.lora.lora_a": (16, 2), "embed.lora.lora_b": (2, 16)}, "tied head"),
    ],
)
def test_other_adapters_are_written_as_they_are_with_the_reason(export, tmp_path, tensors, reason):
    publish(tmp_path, {name: np.ones(shape, np.float32) for name, shape in tensors.items()})
    output = export()
    assert "not a PEFT directory" in output and reason in output
    assert set(jr.checkpoint.list_hf(tmp_path / "out")) == set(tensors)
