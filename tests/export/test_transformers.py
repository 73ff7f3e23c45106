"""transformers opens what `save_version` writes, and PyTorch applies what a `Feed` writes."""

import json

import jax
import pytest

import jaxrefit as jr
from jaxrefit import export as ex

pytestmark = pytest.mark.oracle


def test_a_patched_model_equals_the_exported_one(tmp_path):
    import safetensors
    import torch
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    server = transformers.LlamaForCausalLM(config).to(torch.bfloat16)
    server.save_pretrained(start := tmp_path / "start")
    weights = jr.checkpoint.load_hf(start, jr.checkpoint.list_hf(start))
    jr.Publisher(store := tmp_path / "store").publish(jax.tree.map(lambda x: x + 1e-4, weights))

    report = next(ex.Feed(tmp_path / "patches", start, format="vllm").follow(store))
    assert 0 < report.changed < report.total
    with safetensors.safe_open(report.path, "pt") as file:
        patches = json.loads(file.metadata()["patches"])
        counts = [patch["count"] for patch in patches]
        columns = (file.get_tensor(f"0.{name}").split(counts) for name in ("indices", "values"))
        for patch, indices, values in zip(patches, *columns, strict=True):
            server.state_dict()[patch["name"]].view(-1)[indices] = values

    ex.save_version(store, tmp_path / "out", like=start, max_shard_bytes=4096)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert exported.lm_head.weight is exported.model.embed_tokens.weight
    torch.testing.assert_close(exported.state_dict(), server.state_dict(), rtol=0, atol=0)
