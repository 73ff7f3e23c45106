import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxrefit as jr
from jaxrefit.recipes.pretrained import load_decoder
from jaxrefit.recipes.sampler import generate
from tests.recipes.llama import (
    mesh_of,
    random_tensors,
    reference_logits,
    reference_logprobs,
    write_model,
)

TENSORS = random_tensors()
PROMPTS = [[5], [1, 2, 3, 4, 5], [0, 0], [29, 7, 8]]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), TENSORS)


def sample(directory, prompts=PROMPTS, *, mesh=None, seed=0, max_new_tokens=6, **options):
    mesh = mesh or mesh_of(data=1)
    model, key = load_decoder(directory, mesh), jax.random.key(seed)
    return generate(model, prompts, key, mesh=mesh, max_new_tokens=max_new_tokens, **options)


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_cached_logprobs_equal_the_uncached_forward_pass(directory, axis_type):
    mesh = mesh_of(axis_type, data=2, model=3)
    samples = sample(directory, mesh=mesh, temperature=0.7, min_width=8)
    assert samples.tokens.shape == (4, 8 + 6)
    for row, completion in enumerate(samples.completions()):
        assert samples.tokens[row][samples.mask[row]].tolist() == PROMPTS[row] + completion
        expected = reference_logprobs(TENSORS, PROMPTS[row], completion, 0.7)
        np.testing.assert_allclose(samples.logprobs[row], expected, atol=1e-4)


def test_a_cold_sampler_picks_the_likeliest_tokens(directory):
    completions = sample(directory, temperature=1e-5).completions()
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        logits = reference_logits(TENSORS, prompt + completion)[len(prompt) - 1 : -1]
        assert completion == logits.argmax(-1).tolist()


def test_tokens_follow_the_model_distribution(directory):
    tokens = np.ravel(sample(directory, [[3]] * 4000, max_new_tokens=1).completions())
    odds = np.exp(reference_logits(TENSORS, [3])[0])
    shares = np.bincount(tokens, minlength=30) / len(tokens)
    np.testing.assert_allclose(shares, odds / odds.sum(), atol=0.025)


def test_the_key_decides_the_sample(directory):
    first, again, other = (sample(directory, seed=seed).completions() for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize("everyone_stops", [False, True])
def test_a_row_ends_with_its_first_eos_and_leaves_the_others_alone(directory, everyone_stops):
    free = sample(directory).completions()
    eos_ids = [row[2] for row in free] if everyone_stops else [free[1][1]]
    stopped = sample(directory, eos_ids=eos_ids)
    lengths = [next((i + 1 for i, t in enumerate(row) if t in eos_ids), 6) for row in free]
    assert min(lengths) < 6 and (max(lengths) < 6) == everyone_stops
    assert stopped.completions() == [row[:n] for row, n in zip(free, lengths, strict=True)]
    assert not stopped.tokens[~stopped.mask].any()
    assert not stopped.logprobs[~stopped.mask[:, -6:]].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompts": []}, "prompts: expected at least one"),
        ({"prompts": [[1], []]}, r"prompts\[1\]"),
        ({"prompts": [[30]]}, r"prompts\[0\].* 0 to 29"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"temperature": 0.0}, "temperature"),
    ],
)
def test_bad_input_is_refused(directory, options, message):
    with pytest.raises(jr.RefitError, match=message):
        sample(directory, **options)
