"""The decoder against transformers, on the same weights. Run with `-s` to see the gaps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxrefit as jr
from jaxrefit.recipes.hub import model_directory
from jaxrefit.recipes.pretrained import load_decoder, read_architecture
from tests.recipes.llama import GRANITE, mesh_of

pytestmark = pytest.mark.oracle


def close_calls(scores, k):
    """Routes that settle each near tie as `scores` do, and leave all else to the router.

    Rounding decides a near tie, and one other expert moves the logits of every later token.
    """
    ordered = np.sort(scores)
    close = ordered[..., -k] - ordered[..., -k - 1] < 1e-4
    print(f"{close.sum()} near ties in {close.size} routes")
    return np.where(close[..., None], np.argsort(-scores)[..., :k], -1)


def largest_gap(directory, mesh, tokens, mask):
    import torch
    import transformers

    k = read_architecture(directory).num_experts_per_tok
    options = {"output_router_logits": True, "experts_implementation": "eager"} if k else {}
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        directory, dtype=torch.float32, **options
    )
    with torch.no_grad():
        positions = torch.tensor(mask.cumsum(-1) - 1).clamp(min=0)
        outputs = theirs(torch.tensor(tokens), torch.tensor(mask), positions)
    del theirs
    expected, routes = outputs.logits.numpy(), None
    if k:
        scores = [layer.numpy().reshape(*tokens.shape, -1) for layer in outputs.router_logits]
        routes = close_calls(np.stack(scores, axis=2), k)

    @jax.jit
    def logits(model, routes):
        with jr.routing.replay_routes(model, routes):
            return model(tokens, mask)

    ours = load_decoder(directory, mesh, jnp.float32)
    with jax.set_mesh(mesh):
        found = np.asarray(logits(ours, routes))
    gap = np.abs(found - expected)[mask].max()
    print(f"largest gap {gap:.1e}, largest logit {np.abs(expected[mask]).max():.1f}")
    return gap


@pytest.mark.parametrize(
    ("family", "tied"), [("llama", False), ("llama", True), ("granitemoe", True)]
)
def test_a_random_model_saved_by_transformers(tmp_path, family, tied):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        **(GRANITE if family == "granitemoe" else {"model_type": family, "intermediate_size": 48}),
        vocab_size=96,
        hidden_size=72,
        num_hidden_layers=2,
        num_attention_heads=9,
        num_key_value_heads=3,
        head_dim=6,
        rope_theta=500.0,
        tie_word_embeddings=tied,
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():  # Its norms start at one, which would hide a swap.
        torch.nn.init.normal_(parameter, mean=float(parameter.ndim == 1), std=0.2)
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    assert (tmp_path / "model.safetensors.index.json").exists()

    tokens = np.random.default_rng(0).integers(96, size=(2, 40), dtype=np.int32)
    mask = np.arange(40) >= np.array([[0], [13]])
    assert largest_gap(tmp_path, mesh_of(data=2, model=3), tokens, mask) < 1e-4


@pytest.mark.parametrize(
    ("name", "ways"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 3),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", 2),  # 2.7 GB, and 10 GB of memory.
    ],
    ids=["smollm2", "granite"],
)
def test_a_real_model(name, ways):
    import transformers

    directory = model_directory(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory, padding_side="left")
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(0)  # The recipe fetches no such setting.
    texts = [
        "<|im_start|>user\nWhat is 17+25?<|im_end|>\n<|im_start|>assistant\n17+25=42<|im_end|>",
        "The tide comes in twice a day, because the Moon",
    ]
    batch = tokenizer(texts, padding=True, return_tensors="np")
    tokens, mask = batch["input_ids"].astype(np.int32), batch["attention_mask"].astype(bool)
    assert largest_gap(directory, mesh_of(AxisType.Auto, model=ways), tokens, mask) < 1e-3
