"""What a Tunix run publishes: its steps, its restarts, and a store that fails."""

import contextlib
import dataclasses
import functools
import threading

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tunix
from flax import nnx
from tunix.experimental.generate import utils as v2_memory
from tunix.experimental.generate.testing_utils import PagedSumTransformer

import jaxrefit as jr
from jaxrefit.integrations.tunix import publishing_cluster, rollout_engine
from jaxrefit.store.backends import Store
from jaxrefit.store.chain import Chain
from tests.integrations.tunix.test_engine import (
    DEVICES,
    SAMPLING,
    TRAIN,
    make_cluster,
    params,
    train_and_sync,
)
from tests.support import abstract, assert_same_bits

# On a CPU, Tunix's own sync cannot change a sharding.
LIKE_TRAIN = jax.sharding.Mesh(DEVICES[2:].reshape(2, 1), ("fsdp", "tp"))


def steps_in(url):
    chain = Chain(Store(url))
    return [chain.manifest(version).metadata["step"] for version in range(chain.head() + 1)]


def assert_published(url, model):
    state = nnx.state(model, nnx.Param)
    assert_same_bits(jr.Subscriber(url).pull(abstract(state)), state)


def learn(cluster, steps, reward=None):
    def vary(prompts, completions, **_):
        return [float(n % 3) for n in range(len(completions))]

    algorithm = tunix.GRPOConfig(num_generations=2, num_iterations=1, beta=0.0)
    learner = tunix.GRPOLearner(rl_engine=cluster, algo_config=algorithm, reward_fns=reward or vary)
    learner.train([{"prompts": np.array(["hello world"] * 2)} for _ in range(steps)])


def logged(cluster):
    """Each step's metrics, as Tunix hands them to a logger."""
    rows = {}

    def note(buffer):
        row = {name: op(values) for name, (values, op) in buffer.metrics.items() if op}
        rows.setdefault(buffer.global_steps, {}).update(row)

    cluster.with_external_metrics_logger(note)
    return rows


@contextlib.contextmanager
def outage(url):
    url.rename(url.with_suffix(".away"))
    url.touch()
    try:
        yield
    finally:
        url.unlink()
        url.with_suffix(".away").rename(url)


@pytest.mark.parametrize("ours", [True, False])
def test_every_version_has_its_step_and_a_restart_adds_one_version(ours, tmp_path):
    url = tmp_path / "store"
    for steps in (2, 3):
        training = {
            "max_steps": steps,
            "checkpoint_root_directory": str(tmp_path / "checkpoints"),
            "checkpointing_options": ocp.CheckpointManagerOptions(save_interval_steps=1),
        }
        if ours:
            cluster = make_cluster(rollout_engine(url), training=training)
            assert_same_bits(params(cluster.rollout.model()), params(cluster.actor_trainer.model))
        else:
            kind = functools.partial(publishing_cluster, jr.Publisher(url))
            cluster = make_cluster("vanilla", mesh=TRAIN, kind=kind, training=training)
        assert_published(url, cluster.actor_trainer.model)
        metrics = logged(cluster)
        learn(cluster, steps)
        assert_published(url, cluster.actor_trainer.model)
    assert steps_in(url) == [0, 1, 2, 2, 3]
    assert any(row.get("refit/version", 0) >= 3 for row in metrics.values())


def test_only_new_weights_are_published_from_the_actors_own_mesh(tmp_path):
    """Between mini-batches, Tunix gives such an engine the last sync's weights again."""
    training = {"max_steps": 4, "mini_batch_size": 1}
    learn(make_cluster(rollout_engine(tmp_path), mesh=TRAIN, training=training), 2)
    assert steps_in(tmp_path) == [0, 1, 2]


def test_a_sync_that_ends_no_step_keeps_the_step(tmp_path):
    cluster = make_cluster(rollout_engine(tmp_path))
    train_and_sync(cluster)
    cluster.sync_weights(increment_global_steps=False)
    cluster.close()
    assert steps_in(tmp_path) == [0, 1, 1]


def test_a_sync_returns_before_its_upload(tmp_path, monkeypatch):
    cluster = make_cluster(rollout_engine(tmp_path))
    may_commit = threading.Event()
    commit = Store.commit
    monkeypatch.setattr(Store, "commit", lambda *x: may_commit.wait(60) and commit(*x))
    train_and_sync(cluster)
    assert steps_in(tmp_path) == [0]
    may_commit.set()
    assert cluster.rollout.report.version == 1


def test_an_outage_ends_no_run_and_the_store_catches_up(tmp_path):
    url = tmp_path / "store"
    cluster = make_cluster(rollout_engine(url))
    actor = cluster.actor_trainer.model
    with outage(url):
        for _ in range(2):
            train_and_sync(cluster)
            assert_same_bits(params(cluster.rollout.model()), params(actor))
        assert cluster.rollout.report.version == 0
    train_and_sync(cluster)
    assert cluster.rollout.report.kind == "delta"
    with outage(url):
        train_and_sync(cluster)
        assert cluster.rollout.report.version == 1
    cluster.close()
    assert steps_in(url) == [0, 3, 4]
    assert_published(url, actor)


def test_a_store_that_is_wrong_at_the_start_or_taken_over_ends_the_run(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(jr.StoreError):
        make_cluster(rollout_engine(tmp_path / "file"))
    cluster = make_cluster(rollout_engine(tmp_path / "store"))
    make_cluster(rollout_engine(tmp_path / "store"))
    train_and_sync(cluster)
    with pytest.raises(jr.SupersededError):
        train_and_sync(cluster)


@pytest.mark.parametrize("mesh", [TRAIN, LIKE_TRAIN], ids=["same devices", "other devices"])
def test_tunixs_vanilla_engine_publishes_each_step(mesh, tmp_path):
    kind = functools.partial(publishing_cluster, jr.Publisher(tmp_path))
    cluster = make_cluster("vanilla", mesh=mesh, kind=kind, training={"max_steps": 2})
    learn(cluster, 2)
    assert steps_in(tmp_path) == [0, 1, 2]
    assert cluster.report.kind == "delta" and cluster.report.changed > 0
    assert_published(tmp_path, cluster.actor_trainer.model)


@pytest.mark.parametrize("mesh", [TRAIN, LIKE_TRAIN], ids=["same devices", "other devices"])
def test_so_does_vanilla_v2_which_may_borrow_the_actors_arrays(mesh, tmp_path, monkeypatch):
    # It sizes its cache by the devices' memory, which a CPU does not report. Of Tunix's models, it
    # runs only Gemma 4 and this stand-in.
    monkeypatch.setattr(v2_memory, "_device_hbm_limit_bytes", lambda device: 2**27)
    actor = PagedSumTransformer()
    everywhere = jax.NamedSharding(TRAIN, jax.P())
    actor.offset.set_value(jax.device_put(np.float32(0), everywhere))
    kind = functools.partial(publishing_cluster, jr.Publisher(tmp_path))
    greedy = dataclasses.replace(SAMPLING, max_tokens_to_generate=1, temperature=0.0)
    cluster = make_cluster("vanilla_v2", actor=actor, mesh=mesh, kind=kind, sampling=greedy)
    for step in (1, 2):
        cluster.release_rollout_for_training()
        cluster.actor_trainer.model.offset.set_value(jax.device_put(np.float32(step), everywhere))
        cluster.sync_weights()
        assert cluster.generate(prompt_token_ids=[[3, 4]]).tokens[0].tolist() == [7 + 2 * step]
        assert cluster.report.version == step
        assert jr.HostSubscriber(tmp_path).pull()["offset"] == step
    cluster.close()
    assert steps_in(tmp_path) == [0, 1, 2]
