"""The rollout engine inside Tunix's own cluster."""

import dataclasses
import functools
import runpy
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import qwix
import tunix
from flax import nnx
from tunix.models.qwen3.model import ModelConfig, Qwen3
from tunix.rl.rl_cluster import Mode
from tunix.tests.test_common import MockVocab

import jaxrefit as jr
from jaxrefit import export as ex
from jaxrefit.integrations.tunix import expose_routes, rollout_engine, to_hf
from tests.support import abstract, assert_same_bits

EXAMPLE = Path(__file__).parents[3] / "examples" / "tunix_grpo.py"
DEVICES = np.array(jax.devices()[:4])
TRAIN = jax.sharding.Mesh(DEVICES[:2].reshape(2, 1), ("fsdp", "tp"))
ROLLOUT = jax.sharding.Mesh(DEVICES[2:].reshape(1, 2), ("fsdp", "tp"))
SAMPLING = tunix.RolloutConfig(max_tokens_to_generate=4, max_prompt_length=4, kv_cache_size=8)
CONFIG = ModelConfig(1, 22, 16, 32, 2, 8, 2, 10_000, 1e-6)
TOKENS = jnp.array([[3, 4, 5, 6]] * 2)


def make_actor(config=CONFIG, *, lora=False):
    with jax.set_mesh(TRAIN):
        actor = Qwen3(config, rngs=nnx.Rngs(0))
        state = nnx.state(actor)  # Tunix's loaders shard a model, and its constructors do not.
        nnx.update(actor, jax.device_put(state, nnx.get_named_sharding(state, TRAIN)))
        if lora:
            provider = qwix.LoraProvider(module_path=".*q_proj", rank=2, alpha=4.0)
            inputs = actor.get_model_input()
            actor = qwix.apply_lora_to_model(actor, provider, **inputs, rngs=nnx.Rngs(1))
    return actor


def make_cluster(
    engine,
    *,
    lora=False,
    actor=None,
    mesh=ROLLOUT,
    sampling=SAMPLING,
    kind=tunix.RLCluster,
    training=None,
    **settings,
):
    training = tunix.RLTrainingConfig(
        actor_optimizer=optax.sgd(0.1), eval_every_n_steps=9, **(training or {})
    )
    return kind(
        actor=actor or make_actor(lora=lora),
        tokenizer=MockVocab(),
        cluster_config=tunix.ClusterConfig(
            role_to_mesh={tunix.Role.ACTOR: TRAIN, tunix.Role.ROLLOUT: mesh},
            rollout_engine=engine,
            rollout_config=sampling,
            training_config=training,
            **settings,
        ),
    )


def train_and_sync(cluster, kind=nnx.Param):
    """A step that frees the actor's old arrays, as a donating one does."""
    actor, rng = cluster.actor_trainer.model, np.random.default_rng(cluster.global_steps)

    def trained(x):
        new = jax.device_put(rng.normal(0, 0.3, x.shape).astype(x.dtype), x.sharding)
        x.delete()
        return new

    nnx.update(actor, jax.tree.map(trained, nnx.state(actor, kind)))
    cluster.sync_weights()


def params(model):
    return jax.tree.map(np.asarray, nnx.to_pure_dict(nnx.state(model, nnx.Param)))


@pytest.mark.parametrize("arguments", [[], ["--store", "store"], ["--lora", "--store", "store"]])
def test_the_example_trains_with_a_sampler_that_has_the_actors_bits(
    arguments, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["tunix_grpo.py", "--steps", "2", *arguments])
    script = runpy.run_path(str(EXAMPLE))
    rollout = script["cluster"].rollout
    assert len(script["digests"]) == 3
    if arguments:
        served = nnx.state(rollout.model(), nnx.LoRAParam if "--lora" in arguments else nnx.Param)
        assert rollout.report.version == 2
        assert_same_bits(jr.Subscriber("store").pull(abstract(served)), served)
    embedding = rollout.model().embedder.input_embedding
    embedding[...] += 1
    with pytest.raises(SystemExit, match="The sampler differs"):
        script["check_the_sampler"]()


def test_the_sampler_computes_what_tunixs_own_does_after_a_sync():
    # The meshes have one shape, since on a CPU Tunix's own sync cannot change a sharding.
    found, mesh = [], jax.sharding.Mesh(DEVICES[2:].reshape(2, 1), ("fsdp", "tp"))
    for engine in ("vanilla", rollout_engine()):
        cluster = make_cluster(engine, mesh=mesh)
        before = cluster.get_old_per_token_logps(TOKENS, TOKENS)
        train_and_sync(cluster)
        after = cluster.get_old_per_token_logps(TOKENS, TOKENS)
        assert not np.allclose(before, after)
        found.append((np.asarray(after), cluster.generate(["hello world"] * 2).text))
    assert np.array_equal(found[0][0], found[1][0]) and found[0][1] == found[1][1]


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("offload", [False, True])
def test_on_the_actors_own_mesh_and_with_offloading(lora, offload, tmp_path):
    engine = rollout_engine(tmp_path if lora else None)
    cluster = make_cluster(engine, lora=lora, mesh=TRAIN, offload_to_cpu=offload)
    for _ in range(2):
        cluster.generate(["hello world"] * 2)
        train_and_sync(cluster, nnx.LoRAParam if lora else nnx.Param)
        assert_same_bits(params(cluster.rollout.model()), params(cluster.actor_trainer.model))


def test_a_sampler_on_some_of_the_actors_devices_survives_a_donating_step():
    mesh = jax.sharding.Mesh(DEVICES[:1].reshape(1, 1), ("fsdp", "tp"))
    cluster = make_cluster(rollout_engine(), mesh=mesh)
    actor, before = cluster.actor_trainer.model, jr.digest(cluster.rollout.model())
    step = jax.jit(lambda state: jax.tree.map(jnp.negative, state), donate_argnums=0)
    nnx.update(actor, step(nnx.state(actor, nnx.Param)))
    assert jr.digest(cluster.rollout.model()) == before
    cluster.sync_weights()
    assert_same_bits(params(cluster.rollout.model()), params(actor))


def test_a_publisher_gets_the_whole_actor_in_its_own_layout(tmp_path):
    export = ex.chain(to_hf(CONFIG, lora_alpha=4.0), ex.cast("bfloat16"))
    cluster = make_cluster(
        rollout_engine(publisher=jr.Publisher(tmp_path, export=export)), lora=True
    )
    train_and_sync(cluster, nnx.LoRAParam)
    actor = cluster.actor_trainer.model
    expected = jax.jit(export)(nnx.state(actor, nnx.Param))
    assert cluster.rollout.report.kind == "delta" and cluster.rollout.report.changed > 0
    assert_same_bits(jr.Subscriber(tmp_path).pull(abstract(expected)), expected)
    assert_same_bits(params(cluster.rollout.model()), params(actor))


def test_evaluation_may_need_a_longer_cache_than_training():
    longer = dataclasses.replace(SAMPLING, max_tokens_to_generate=12, kv_cache_size=16)
    cluster = make_cluster(rollout_engine(), sampling={Mode.TRAIN: SAMPLING, Mode.EVAL: longer})
    assert len(cluster.generate(["hello world"] * 2, mode=Mode.EVAL).text) == 2
    train_and_sync(cluster)
    assert_same_bits(params(cluster.rollout.model()), params(cluster.actor_trainer.model))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"url": "a", "dtype": "bfloat16"}, r"pass publisher=jaxrefit.Publisher\(url, dtype="),
        ({"url": "a", "kept": 2}, "found 'kept'"),
        ({"codec": "compact"}, "no url was given"),
        ({"max_lag": 1}, "no servers were given"),
        ({"servers": ["http://127.0.0.1:1"]}, "expected a publisher too"),
        ({"publisher": "s3://a"}, "expected a jaxrefit.Publisher"),
    ],
)
def test_a_wrong_option_is_refused_before_any_model_is_made(options, message):
    with pytest.raises(jr.InputError, match=message):
        rollout_engine(**options)


def test_routes_are_refused_since_tunix_would_not_replay_them():
    sampling = dataclasses.replace(SAMPLING, return_routed_experts=True)
    make_cluster(rollout_engine(), sampling=sampling)  # A dense model has none to lose.
    config = dataclasses.replace(CONFIG, num_experts=4, num_experts_per_tok=2)
    with pytest.raises(jr.InputError, match="would train without replaying them"):
        make_cluster(rollout_engine(), actor=expose_routes(make_actor(config)), sampling=sampling)


def test_tunix_still_drops_the_routes_that_an_engine_returns():
    """When this fails, the refusal above can go."""

    class Routed(rollout_engine().func):
        def generate(self, *arguments, **options):
            output = super().generate(*arguments, **options)
            return dataclasses.replace(output, routed_experts=[np.zeros((8, 1, 2), int)] * 2)

    cluster = make_cluster(functools.partial(Routed, **rollout_engine().keywords))
    assert cluster.generate(["hello world"] * 2).routed_experts is None


def test_a_server_pulls_adapters_in_the_samplers_dtype(tmp_path):
    """These are the lines of docs/tunix.md."""
    sampling = dataclasses.replace(SAMPLING, data_type=jnp.bfloat16)
    cluster = make_cluster(rollout_engine(tmp_path), lora=True, sampling=sampling)
    train_and_sync(cluster, nnx.LoRAParam)
    cluster.close()

    model = make_actor(lora=True)
    adapters = jax.tree.map(lambda x: x.astype(jnp.bfloat16), nnx.state(model, nnx.LoRAParam))
    adapters = jr.Subscriber(tmp_path).pull(adapters, donate=True)
    nnx.update(model, adapters)
    expected = nnx.state(cluster.rollout.model(), nnx.LoRAParam)
    assert_same_bits(nnx.state(model, nnx.LoRAParam), expected)
