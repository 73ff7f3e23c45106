"""Real ``dist_rl`` workers under Tunix's orchestrator. They share a process, since Tunix's gRPC
server listens on every interface."""

import asyncio
import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from tunix.common.configs import TrainingConfig
from tunix.dist_rl.common import datatypes, test_utils
from tunix.dist_rl.orchestrator.orchestrator import ClusterOrchestrator
from tunix.dist_rl.rollout.sampler import SamplingRequest
from tunix.dist_rl.rollout.vanilla_sampler import VanillaSampler
from tunix.dist_rl.weight_sync.weight_sync_coordinator import WeightSyncError
from tunix.dist_rl.worker.remote_execution import (
    InProcessActorHandle,
    InProcessRemoteExecutionServer,
)
from tunix.dist_rl.worker.rollout_worker import RolloutConfig, RolloutWorker
from tunix.dist_rl.worker.trainer_worker import TrainerWorker
from tunix.tests.test_common import MockVocab

import jaxrefit as jr
from jaxrefit.integrations.tunix.dist_rl import StoreHandler, StoreSampler, StoreTrainer
from tests.integrations.tunix.test_engine import CONFIG, ROLLOUT, TRAIN, make_actor, params
from tests.support import assert_same_bits

SAMPLING = RolloutConfig(
    max_tokens_to_generate=4,
    max_prompt_length=4,
    kv_cache_size=16,
    return_logprobs=True,
    temperature=0.0,
    top_p=None,
)


def rounded(model):
    """A copy in bfloat16, on the samplers' mesh."""
    graph, state = nnx.split(model)
    state = jax.tree.map(lambda x: np.asarray(x).astype(jnp.bfloat16), state)
    return nnx.merge(graph, jax.device_put(state, nnx.get_named_sharding(state, ROLLOUT)))


def model_inputs(payload):
    batch, length = payload.token_ids.shape
    return {
        "input_tokens": payload.token_ids,
        "input_mask": payload.token_mask,
        "positions": jnp.tile(jnp.arange(length), (batch, 1)),
        "attention_mask": jnp.tile(jnp.tri(length, dtype=bool), (batch, 1, 1)),
    }


class Run:
    """A trainer worker and a rollout worker for each of ``followed``, which are stores."""

    def __init__(self, url, followed, *, lora=False, config=CONFIG, learning_rate=1e-2):
        actor = make_actor(config, lora=lora)
        self.samplers = []
        for number, store in enumerate(followed):
            arguments = (f"rollout-{number}", SAMPLING, rounded(actor), MockVocab())
            self.samplers.append(StoreSampler(*arguments, subscriber=jr.Subscriber(store)))
        with jax.set_mesh(TRAIN):
            self.trainer = StoreTrainer(
                actor,
                optax.adam(learning_rate),
                TrainingConfig(eval_every_n_steps=99),
                publisher=jr.Publisher(url, dtype="bfloat16"),
            ).with_gen_model_input_fn(model_inputs)
        self.worker = TrainerWorker(
            lambda: self.trainer, execution_context=lambda: jax.set_mesh(TRAIN)
        )
        self.orchestrator = ClusterOrchestrator(weight_sync_handler=StoreHandler())
        self.orchestrator.registry.register_handle(
            "trainer", [datatypes.Role.ACTOR], in_process(self.worker)
        )
        for sampler in self.samplers:
            worker = RolloutWorker(
                worker_id=sampler.server_id,
                sampler=sampler,
                tokenizer=MockVocab(),
                chat_parser=test_utils.MockChatParser(),
                env_name="mock_env",
                agent_name="mock_agent",
                config=SAMPLING,
            )
            self.orchestrator.registry.register(worker)

    @contextlib.contextmanager
    def running(self):
        with self.orchestrator, asyncio.Runner() as self._runner:
            yield

    def step(self):
        tokens = np.random.default_rng(self.trainer.train_steps).integers(3, 22, (2, 8))
        payload = datatypes.SFTTrainerPayload(token_ids=tokens, token_mask=tokens > 0)
        self.worker.fwd_bwd(datatypes.TrainRequest(payload=payload))
        self.worker.update()

    def sync(self):
        return self._runner.run(self.orchestrator.engine.sync_weights())


def in_process(worker):
    return InProcessActorHandle(InProcessRemoteExecutionServer(worker))


def logprobs(sampler):
    request = SamplingRequest(prompt="hello world")
    with jax.set_mesh(ROLLOUT):
        return np.asarray(asyncio.run(sampler.sample(request)).logprobs)


@pytest.mark.parametrize("lora", [False, True])
def test_each_round_gives_every_sampler_the_trainers_bits(lora, tmp_path):
    run = Run(tmp_path, [tmp_path] * 2, lora=lora)
    before = logprobs(run.samplers[0])
    with run.running():
        for step in (1, 2, 3):
            run.step()
            assert run.sync() == step
            for sampler in run.samplers:
                assert_same_bits(params(sampler.transformer), params(rounded(run.trainer.model)))
    assert run.trainer.report.kind == "delta" and run.trainer.report.changed > 0
    assert (run.trainer.report.total < 100) == lora

    fresh = VanillaSampler("fresh", SAMPLING, rounded(run.trainer.model), MockVocab())
    assert np.array_equal(logprobs(run.samplers[0]), logprobs(fresh))
    assert not np.array_equal(before, logprobs(fresh))
    subscriber = jr.HostSubscriber(tmp_path)
    subscriber.pull()
    assert subscriber.metadata["step"] == 3


def test_a_round_that_one_sampler_fails_changes_none_and_the_next_succeeds(tmp_path):
    url = tmp_path / "store"
    other = tmp_path / "other"
    run = Run(url, [url, other])
    before = params(run.samplers[0].transformer)
    jr.Publisher(other).publish(nnx.state(run.samplers[1].transformer, nnx.Param))
    with run.running():
        run.step()
        with pytest.raises(WeightSyncError) as caught:
            run.sync()
        assert "is not the one that the trainer has just published" in str(
            caught.value.result.failures
        )
        for sampler in run.samplers:
            assert_same_bits(params(sampler.transformer), before)

        other.rename(tmp_path / "removed")
        other.symlink_to(url)
        run.step()
        run.sync()
        for sampler in run.samplers:
            assert_same_bits(params(sampler.transformer), params(rounded(run.trainer.model)))
