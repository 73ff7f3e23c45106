"""Routes on their way from the sampler to the train step, against the NumPy forward pass."""

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import jaxrefit as jr
from jaxrefit.cli import main
from jaxrefit.recipes.grpo import Learner, score
from jaxrefit.recipes.pretrained import load_decoder
from jaxrefit.recipes.sampler import Samples, generate
from tests.recipes.llama import (
    GRANITE,
    mesh_of,
    random_tensors,
    reference_logprobs,
    write_model,
)

pytestmark = pytest.mark.usefixtures("unoptimized")

TENSORS = random_tensors(experts=True)
FEWER = {"prompts": 16, "group_size": 2, "max_new_tokens": 3}
PROMPTS = [[5], [1, 2, 3, 4, 5], [0, 0], [29, 7, 8]]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), TENSORS, **GRANITE)


def test_the_sampler_returns_the_route_of_each_token_and_dummies_after_it(directory):
    mesh = mesh_of(data=2, model=3)
    model, key = load_decoder(directory, mesh), jax.random.key(0)
    samples = generate(model, PROMPTS, key, mesh=mesh, max_new_tokens=6, eos_ids=range(8))
    assert (samples.routes.shape, samples.routes.dtype) == ((4, 11, 2, 2), np.int8)
    assert not samples.mask[:, -1].all() and (samples.routes[~samples.mask] == [0, 1]).all()
    for row, completion in enumerate(samples.completions()):
        routes = np.full((samples.mask[row].sum(), 2, 2), -1)
        logprobs = reference_logprobs(TENSORS, PROMPTS[row], completion, routes=routes)
        routes[-1] = [0, 1]
        np.testing.assert_array_equal(samples.routes[row][samples.mask[row]], routes)
        np.testing.assert_allclose(samples.logprobs[row, : len(completion)], logprobs, atol=1e-4)


def test_scoring_and_learning_follow_routes_that_the_router_would_not_choose(directory):
    mesh, rng = mesh_of(AxisType.Auto, data=2, model=3), np.random.default_rng(0)
    model = load_decoder(directory, mesh)
    tokens = rng.integers(30, size=(2, 5), dtype=np.int32)
    routes = rng.random((2, 5, 2, 5)).argsort()[..., :2].astype(np.int8)  # Never expert 5.
    rows = zip(tokens, routes, strict=True)
    expected = np.float32([reference_logprobs(TENSORS, t[:2], t[2:], routes=r) for t, r in rows])
    samples = Samples(tokens, np.ones((2, 5), bool), expected, routes)

    logprobs, used = score(model, samples, mesh=mesh)
    np.testing.assert_allclose(logprobs, expected, atol=1e-4)
    np.testing.assert_array_equal(used, routes[:, :-1])

    learner, mlp = Learner(model, optax.sgd(0.1), mesh=mesh), model.layers[0].mlp
    router, experts = np.array(mlp.router.kernel[...]), np.array(mlp.down_proj.kernel[...])
    assert learner.step(samples, np.float32([1, -2])) == pytest.approx(0.5, abs=1e-4)
    np.testing.assert_array_equal(learner.used_routes, routes[:, :-1])
    trained = np.isin(range(6), routes[:, :-1, 0]).tolist()  # The last token predicts nothing.
    assert (np.array(mlp.router.kernel[...]) != router).any(axis=0).tolist() == trained
    assert (np.array(mlp.down_proj.kernel[...]) != experts).any(axis=(1, 2)).tolist() == trained


def test_the_tiny_config_replays_every_route_and_its_trace_passes(run_here):
    run = run_here("tiny-moe", steps=5, sampling=FEWER)
    assert [(row[4], row[-1]) for row in run.rows[1:]] == [("0.00%", "agrees")] * 5
    assert "jaxrefit check-trace logs/r3_trace" in run.output
    assert main(["check-trace", "logs/r3_trace", "--require-forward-verify"]) == 0
    counts = jr.routing.check_trace("logs/r3_trace").counts["event"]
    assert counts["rollout_payload_sample"] == 4 * 16 * 2  # Four of the five steps.


def test_without_replay_some_routes_differ_and_the_trace_fails(run_here):
    routing = {"replay": False, "trace": "my trace"}
    run = run_here("tiny-moe", steps=1, sampling=FEWER, routing=routing)
    assert 0 < float(run.rows[1][4].removesuffix("%")) < 20
    assert main(["check-trace", "my trace"]) == 1


def test_routing_needs_experts(run_here):
    with pytest.raises(jr.RefitError, match="routing: expected a model with experts"):
        run_here(routing={"replay": True})
