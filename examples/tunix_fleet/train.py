"""GRPO in Tunix, on samples from vLLM servers. `make demo-fleet` runs it with two of them.

The model is a tiny Qwen3 that learns to answer with numbers. Four lines differ from a plain Tunix
script, and each is marked.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import transformers
import tunix
from orbax.checkpoint.checkpoint_managers import FixedIntervalPolicy
from tunix.models.qwen3.model import ModelConfig
from tunix.models.qwen3.params import create_model_from_safe_tensors
from tunix.sft.checkpoint_options import TunixCheckpointingOptions

import jaxrefit as jr  # The first line.
from jaxrefit.integrations.tunix import rollout_engine, to_hf  # The second line.

CONFIG = ModelConfig(
    num_layers=2,
    vocab_size=64,
    embed_dim=256,
    hidden_dim=256,
    num_heads=4,
    head_dim=64,
    num_kv_heads=4,
    rope_theta=10_000,
    norm_eps=1e-5,
    use_tied_embedding=True,
)
PROMPTS = ["count for me", "pick a number", "how many", "roll the dice"]
LENGTH = 8  # Of a completion.

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", type=Path, required=True, help="the servers' checkpoint")
parser.add_argument("--store", required=True, help="a directory or a URL that the servers reach")
parser.add_argument("--servers", nargs="+", required=True, help="their addresses")
parser.add_argument("--checkpoints", type=Path, required=True, help="where to save and resume")
parser.add_argument("--steps", type=int, default=16)


def reward(prompts: list[str], completions: list[str], **_: object) -> list[float]:
    return [sum(map(str.isdigit, text.split())) / LENGTH for text in completions]


def train(options: argparse.Namespace, cluster_class: type = tunix.RLCluster) -> None:
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape(1, 1), ("fsdp", "tp"))
    actor = create_model_from_safe_tensors(str(options.model), CONFIG, mesh, jnp.float32)
    publisher = jr.Publisher(options.store, export=to_hf(actor), dtype="bfloat16")  # The third.
    cluster = cluster_class(
        actor=actor,
        tokenizer=transformers.AutoTokenizer.from_pretrained(options.model),
        cluster_config=tunix.ClusterConfig(
            role_to_mesh={tunix.Role.ACTOR: mesh, tunix.Role.ROLLOUT: mesh},
            rollout_engine=rollout_engine(
                publisher=publisher, servers=options.servers
            ),  # The last.
            rollout_config=tunix.RolloutConfig(
                max_tokens_to_generate=LENGTH, max_prompt_length=4, return_logprobs=True, seed=0
            ),
            training_config=tunix.RLTrainingConfig(
                actor_optimizer=optax.adam(3e-4),
                max_steps=options.steps,
                eval_every_n_steps=1000,
                checkpoint_root_directory=str(options.checkpoints.absolute()),
                checkpointing_options=TunixCheckpointingOptions(FixedIntervalPolicy(4)),
            ),
        ),
    )
    algorithm = tunix.GRPOConfig(num_generations=8, num_iterations=1, beta=0.0)
    learner = tunix.GRPOLearner(rl_engine=cluster, algo_config=algorithm, reward_fns=reward)
    learner.train([{"prompts": np.array(PROMPTS)} for _ in range(options.steps)])


if __name__ == "__main__":
    train(parser.parse_args())
