"""The engine that samples on servers, against mocks. `make demo-fleet` uses real ones."""

import dataclasses
import itertools
import subprocess
import sys
import threading
from concurrent import futures

import jax
import numpy as np
import pytest
from flax import nnx, traverse_util
from tunix.rl.rl_cluster import Mode
from tunix.tests.test_common import MockVocab

import jaxrefit as jr
from jaxrefit.integrations.tunix import rollout_engine, servers, to_hf
from tests.integrations.tunix.mock_vllm import FIRST_WORD, MockServer
from tests.integrations.tunix.test_engine import (
    CONFIG,
    SAMPLING,
    TOKENS,
    TRAIN,
    make_cluster,
    train_and_sync,
)
from tests.integrations.tunix.test_publishing import learn, logged, outage, steps_in
from tests.integrations.vllm.serving import wait_until
from tests.support import assert_same_bits

SERVER = {"max_model_len": 32, "logprobs_mode": "processed_logprobs", "skip_tokenizer_init": False}
PROMPTS = ["hello world", "My name is", "hello", "hello world"]


class Fleet:
    def __init__(self, url):
        self.url = url
        self.servers = [MockServer(MockVocab(), dict(SERVER)) for _ in range(2)]
        self.clusters = []

    def cluster(self, sampling=SAMPLING, settings=None, **options):
        publisher = jr.Publisher(self.url, export=to_hf(CONFIG))
        addresses = [server.address for server in self.servers]
        options = {"timeout": 60, "servers": addresses} | options
        engine = rollout_engine(publisher=publisher, **options)
        self.clusters.append(make_cluster(engine, sampling=sampling, **(settings or {})))
        return self.clusters[-1]

    def restart(self, number, **changes):
        self.servers[number].kill()
        self.servers[number] = MockServer(MockVocab(), SERVER | changes, self.servers[number].port)
        return self.servers[number]


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    monkeypatch.setattr(servers, "_SLOW_POLL_SECONDS", 0.1)
    fleet = Fleet(tmp_path / "store")
    yield fleet
    for server in fleet.servers:
        server.kill()
    for cluster in fleet.clusters:
        cluster.rollout.close()


def sampled_steps(cluster):
    """The steps of the weights that made a batch."""
    return {int(tokens[0]) - FIRST_WORD for tokens in cluster.generate(PROMPTS).tokens}


def assert_holds_the_actor(server, cluster):
    tensors = to_hf(CONFIG)(nnx.state(cluster.actor_trainer.model))
    assert_same_bits(server.weights, traverse_util.flatten_dict(tensors, sep="."))


@pytest.mark.parametrize("offload", [False, True])
def test_a_learner_gets_the_newest_weights_from_every_server(offload, fleet, monkeypatch):
    monkeypatch.setattr(servers, "_STRAGGLER_SECONDS", 60)
    settings = {"training": {"max_steps": 3}, "mesh": TRAIN, "offload_to_cpu": offload}
    cluster = fleet.cluster(dataclasses.replace(SAMPLING, return_logprobs=True), settings)
    metrics = logged(cluster)
    first_words = []

    def reward(prompts, completions, **_):
        first_words.append({MockVocab().EncodeAsIds(text)[0] - FIRST_WORD for text in completions})
        return [float(len(text)) for text in completions]

    learn(cluster, 3, reward)
    assert first_words == [{0}, {1}, {2}]
    assert steps_in(fleet.url) == [0, 1, 2, 3]
    for server in fleet.servers:
        assert len(server.requests) == 6
        assert_holds_the_actor(server, cluster)
    assert metrics[1]["refit/max_lag"] == 0 and metrics[1]["refit/servers"] == 2
    assert metrics[1]["refit/version"] == 2 and metrics[1]["refit/wire_bytes"] > 0
    assert sampled_steps(cluster) == {3}  # A cluster that was closed still samples.


def test_the_request_and_the_output_are_what_tunix_means(fleet):
    sampling = dataclasses.replace(
        SAMPLING,
        seed=jax.random.key(1),
        top_k=-1,
        eos_tokens=[7],
        return_logprobs=True,
        rollout_vllm_sampling_kwargs={"min_p": 0.1},
    )
    cluster = fleet.cluster(sampling, servers=[fleet.servers[0].address])
    output = cluster.generate(PROMPTS)
    theirs = make_cluster("vanilla", mesh=TRAIN).generate(PROMPTS)
    assert np.array_equal(output.left_padded_prompt_tokens, theirs.left_padded_prompt_tokens)
    assert np.array_equal(output.prompt_lengths, theirs.prompt_lengths)
    assert output.text == [MockVocab().DecodeIds(tokens) for tokens in output.tokens]
    assert np.array_equal(output.logprobs, np.array(output.tokens) / -8)

    requests = fleet.servers[0].requests
    expected = {"temperature": 0.9, "top_k": 0, "min_p": 0.1, "stop_token_ids": [2, 7]}
    assert {name: requests[0][name] for name in expected} == expected
    assert len({request["seed"] for request in requests}) == len(PROMPTS)
    assert fleet.cluster(sampling, servers=[fleet.servers[1].address]).generate(PROMPTS).text == (
        output.text
    )
    assert cluster.generate(prompt_token_ids=[[5, 6]]).prompt_lengths.tolist() == [2]
    assert requests[-1]["prompt"] == [5, 6]


def test_old_logprobs_are_those_of_tunixs_own_sampler(fleet):
    ours = fleet.cluster().get_old_per_token_logps(TOKENS, TOKENS)
    theirs = make_cluster("vanilla", mesh=TRAIN).get_old_per_token_logps(TOKENS, TOKENS)
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_an_allowed_lag_overlaps_an_update_and_is_never_exceeded(fleet):
    cluster = fleet.cluster(max_lag=1)
    metrics = logged(cluster)
    for server in fleet.servers:
        server.may_stage.clear()
    train_and_sync(cluster)
    assert sampled_steps(cluster) == {0}
    train_and_sync(cluster)
    with futures.ThreadPoolExecutor() as pool:
        waiting = pool.submit(sampled_steps, cluster)
        assert not futures.wait([waiting], 0.5).done
        fleet.servers[0].may_stage.set()
        assert waiting.result() <= {1, 2}
    assert len(fleet.servers[1].requests) == 2  # It got none once it lagged by two.
    fleet.servers[1].may_stage.set()
    cluster.close()
    assert metrics[1]["refit/lag"] == 1


def test_a_sample_that_a_sync_outdates_is_made_again(fleet):
    cluster = fleet.cluster()
    order = itertools.count()
    is_last = threading.Event()
    has_synced = threading.Event()

    def hold_the_last(request):
        if next(order) == len(PROMPTS) - 1:
            is_last.set()
            has_synced.wait(60)

    for server in fleet.servers:
        server.before_answer = hold_the_last
    with futures.ThreadPoolExecutor() as pool:
        sampling = pool.submit(sampled_steps, cluster)
        is_last.wait(60)
        train_and_sync(cluster)
        wait_until(lambda: all(server.label == "1" for server in fleet.servers), 60)
        has_synced.set()  # That sample now spans two versions.
        assert sampling.result() == {1}


@pytest.mark.parametrize("fault", ["killed", "frozen", "failing", "mislabelled"])
def test_a_server_that_fails_within_a_batch_is_passed_over(fault, fleet, monkeypatch):
    monkeypatch.setattr(servers, "_SILENT_SECONDS", 2)
    cluster = fleet.cluster()
    victim = fleet.servers[1]

    def fail(request):
        if fault == "mislabelled":
            victim.label = "default"
            return
        if fault == "killed":
            victim.kill()
        if fault == "frozen":
            victim.is_frozen = True
            victim.answer("/", None)
        raise RuntimeError("The engine is dead.")

    victim.before_answer = fail
    assert sampled_steps(cluster) == {0}
    assert victim.requests and len(fleet.servers[0].requests) == len(PROMPTS)
    train_and_sync(cluster)

    returned = fleet.restart(1)
    wait_until(lambda: sampled_steps(cluster) == {1} and returned.requests, 60)
    assert_holds_the_actor(returned, cluster)


def test_a_server_that_comes_back_unsuitable_gets_no_request(fleet, caplog):
    cluster = fleet.cluster()
    returned = fleet.restart(1, max_model_len=4)
    wait_until(lambda: "--max-model-len 8" in caplog.text, 60)
    assert sampled_steps(cluster) == {0}
    assert not returned.requests and returned.version is None


def test_a_server_that_a_killed_trainer_left_paused_is_taken_over(fleet):
    fleet.servers[0].answer("/collective_rpc", {"method": "jaxrefit_hold", "kwargs": {}})
    fleet.servers[0].answer("/pause", {})
    assert sampled_steps(fleet.cluster(servers=[fleet.servers[0].address])) == {0}


def test_another_stores_version_of_the_same_number_is_not_sampled_from(fleet, tmp_path):
    fleet.cluster().rollout.close()
    fleet.url = tmp_path / "another"
    with pytest.raises(jr.RefitError, match=r"no version of this run[\s\S]*jaxrefit follow"):
        fleet.cluster(update_servers=False, timeout=1)


def test_it_works_beside_follow(fleet):
    addresses = [server.address for server in fleet.servers]
    command = [sys.executable, "-m", "jaxrefit", "follow", fleet.url, "--server", *addresses]
    with subprocess.Popen(command) as follow:
        try:
            cluster = fleet.cluster(update_servers=False, timeout=120)
            train_and_sync(cluster)
            assert sampled_steps(cluster) == {1}
        finally:
            follow.terminate()


def test_the_run_waits_out_an_outage_that_its_servers_feel(fleet, caplog):
    cluster = fleet.cluster(max_lag=1)
    with futures.ThreadPoolExecutor() as pool:
        with outage(fleet.url):
            train_and_sync(cluster)
            assert sampled_steps(cluster) == {0}
            syncing = pool.submit(train_and_sync, cluster)
            wait_until(lambda: "the servers need the weights of step 2" in caplog.text, 60)
            assert not syncing.done()
        syncing.result()
    assert sampled_steps(cluster) == {2}
    assert steps_in(fleet.url) == [0, 2]


def test_each_wait_ends_at_the_timeout_with_its_cause(fleet):
    cluster = fleet.cluster(timeout=3)

    def fail(request):
        raise RuntimeError("Out of memory.")

    for server in fleet.servers:
        server.before_answer = fail
    with pytest.raises(jr.RefitError, match=r"failed for 3 seconds.*Out of memory"):
        sampled_steps(cluster)
    for server in fleet.servers:
        server.staging_error = "The disk is full."
    train_and_sync(cluster)
    with pytest.raises(jr.RefitError, match=r"in 3 seconds[\s\S]*The disk is full"):
        sampled_steps(cluster)
    with outage(fleet.url), pytest.raises(jr.StoreError, match="refused them for 3 seconds"):
        train_and_sync(cluster)


def test_weights_that_have_diverged_are_held_back(fleet):
    cluster = fleet.cluster(timeout=3)
    cluster.actor_trainer.model.final_norm.w[...] *= np.nan
    cluster.sync_weights()
    with pytest.raises(jr.RefitError, match="16 of its weights are NaN or infinite"):
        sampled_steps(cluster)
    assert [server.version for server in fleet.servers] == [0, 0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"beam_size": 2}, "beam_size: expected None"),
        ({"return_logits": True}, "return_logits: expected False"),
        ({"num_logprobs": 4}, "num_logprobs: expected 1, found 4"),
        ({"rollout_vllm_sampling_kwargs": {"typical_p": 1}}, "found 'typical_p'"),
        ({"rollout_vllm_sampling_kwargs": {"min_p": 2}}, r"min_p must be in \[0, 1\]"),
        ({"max_tokens_to_generate": 40}, "--max-model-len 44"),
        ({"return_logprobs": True}, "--logprobs-mode processed_logprobs"),
    ],
)
def test_an_option_that_would_be_lost_is_refused_before_the_store_is_touched(
    changes, message, fleet
):
    fleet.servers[1].model_config["logprobs_mode"] = "raw_logprobs"
    with pytest.raises(jr.InputError, match=message):
        fleet.cluster({Mode.TRAIN: SAMPLING, Mode.EVAL: dataclasses.replace(SAMPLING, **changes)})
    assert not fleet.url.exists()


def test_a_wrong_fleet_is_named_before_the_first_step(fleet):
    wrong = fleet.servers[1]
    words = MockVocab.DEFAULT_MAPPING
    wrong.tokenizer = MockVocab({word: 21 - number for word, number in words.items()})
    with pytest.raises(jr.MismatchError, match=f"{wrong.address} has another tokenizer"):
        fleet.cluster()
    fleet.restart(1, rope_theta=5e6)
    with pytest.raises(jr.MismatchError, match="rope_theta of 10000, found 5000000"):
        fleet.cluster()
    wrong = fleet.restart(1)
    wrong.staging_error = "lm_head.weight: only in the checkpoint"
    with pytest.raises(jr.MismatchError, match=f"{wrong.address} cannot take.*lm_head.weight"):
        fleet.cluster()
    wrong.kill()
    assert sampled_steps(fleet.cluster()) == {0}
    fleet.clusters.pop().rollout.close()
    fleet.servers[0].kill()
    with pytest.raises(jr.InputError, match=rf"found none[\s\S]*{wrong.address}.*refused"):
        fleet.cluster()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"servers": "http://127.0.0.1:1"}, "expected a list"),
        ({"servers": []}, "expected a list"),
        ({"servers": ["ftp://127.0.0.1"]}, "^servers: expected an address"),
        ({"servers": ["127.0.0.1:1", "http://127.0.0.1:1/v1"]}, "each address once"),
        ({"max_lag": -1}, "max_lag: expected an integer"),
        ({"timeout": 0}, "timeout: expected some seconds"),
        ({"server_options": {"freeze": "visual.*"}}, "found 'freeze'"),
        ({"server_options": {"url": "store"}}, "expected a URL or an absolute path"),
        ({"server_options": {"frozen": "a"}, "update_servers": False}, "to `jaxrefit follow`"),
    ],
)
def test_a_wrong_argument_is_refused(options, message, fleet):
    with pytest.raises(jr.InputError, match=message):
        fleet.cluster(**options)
