"""Trains SmolLM2-135M-Instruct with Tunix's GRPO, while a server in another process follows.

Each sync is timed three ways: by Tunix's own sampler, by ``copy_weights``, and by a copy that is
also published. The run fails if a sampler or the server ever has other bits than the actor. It
downloads the model, and needs Tunix and about 8 GB of memory: ``make bench-tunix``.
"""

import argparse
import functools
import hashlib
import multiprocessing
import statistics
import tempfile
import time
from multiprocessing.connection import Connection
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
import transformers
import tunix
from flax import nnx
from tunix.models.llama3 import params
from tunix.models.llama3.model import Llama3, ModelConfig
from tunix.rl.rollout.vanilla_rollout import VanillaRollout

import jaxrefit as jr
from jaxrefit.integrations.tunix import rollout_engine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONFIG = ModelConfig(30, 49152, 576, 1536, 9, 64, 3, 100_000, 1e-5, weight_tying=True)
PROMPTS = ["The sum of 3 and 4 is", "My favourite number is", "A week has", "The year was"]


def sha256(weights: Any) -> str:
    """Of the parameters in bfloat16, by NumPy and hashlib alone."""
    total = hashlib.sha256()
    for leaf in jax.tree.leaves(nnx.state(weights, nnx.Param)):
        copy = jax.device_put(leaf, leaf.sharding, may_alias=False)
        on_host = np.asarray(copy)  # This would be cached in the leaf itself.
        total.update(on_host.astype(jnp.bfloat16).tobytes())
    return total.hexdigest()


def serve(url: str, trainer: Connection) -> None:
    """It starts without weights, on one device, and answers each version with its hash."""
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:1], (1, 1)), ("fsdp", "tp"))
    with jax.set_mesh(mesh), jr.Subscriber(url) as subscriber:
        model = nnx.eval_shape(lambda: jr.export.cast("bfloat16")(Llama3(CONFIG, rngs=nnx.Rngs(0))))
        for version in iter(trainer.recv, None):
            started = time.perf_counter()
            subscriber.pull(model, version=version, donate=True)
            trainer.send((time.perf_counter() - started, sha256(model)))


def timed_engine(url: str, server: Connection, rows: list[dict[str, float]]) -> Any:
    """The engine with a store, which also syncs and checks the two other kinds of sampler."""
    engine = rollout_engine(url)

    class Timed(engine.func):  # type: ignore[name-defined]
        def __init__(self, **arguments: Any) -> None:
            super().__init__(**arguments, **engine.keywords)
            copying = rollout_engine()(**arguments)
            cache = tunix.CacheConfig(cache_size=8, num_layers=30, num_kv_heads=3, head_dim=64)
            own = VanillaRollout(
                rollout_engine()(**arguments).model(), arguments["tokenizer"], cache
            )
            self.samplers = {"Tunix's own": own, "copy_weights": copying}

        def update_params(self, params: Any, filter_types: Any = None) -> None:
            # On a CPU, Tunix sets a guard that its own sync trips once a step has resharded a leaf.
            with jax.transfer_guard("allow"):
                self.sync_each_way(params, filter_types)

        def sync_each_way(self, params: Any, filter_types: Any) -> None:
            row = {}
            hashes = set()
            for name, sampler in {**self.samplers, "copy and publish": super()}.items():
                started = time.perf_counter()
                sampler.update_params(params, filter_types)
                jax.block_until_ready(nnx.state(sampler.model()))
                row[name] = time.perf_counter() - started
                hashes.add(sha256(sampler.model()))
            server.send(self.report.version)
            row["the server's pull"], served = server.recv()
            if hashes | {served} != {sha256(params)}:
                raise SystemExit(f"Version {self.report.version} differs from the actor.")
            row["its publish"] = self.report.seconds
            row["MB"] = self.report.wire_bytes / 1e6
            row["% changed"] = 100 * self.report.changed / self.report.total
            print(self.report.version, {name: round(x, 3) for name, x in row.items()}, flush=True)
            rows.append(row)

    return functools.partial(Timed)


def reward(prompts: list[str], completions: list[str], **_: object) -> list[float]:
    return [sum(map(str.isdigit, text)) - len(text) / 100 for text in completions]


def train(engine: Any, steps: int) -> None:
    jax.config.update("jax_num_cpu_devices", 4)
    halves = np.reshape(jax.devices(), (2, 2, 1))
    train_mesh, rollout_mesh = (jax.sharding.Mesh(half, ("fsdp", "tp")) for half in halves)
    folder = huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    cluster = tunix.RLCluster(
        actor=params.create_model_from_safe_tensors(folder, CONFIG, train_mesh, jnp.float32),
        tokenizer=transformers.AutoTokenizer.from_pretrained(folder),
        cluster_config=tunix.ClusterConfig(
            role_to_mesh={tunix.Role.ACTOR: train_mesh, tunix.Role.ROLLOUT: rollout_mesh},
            rollout_engine=engine,
            rollout_config=tunix.RolloutConfig(
                max_tokens_to_generate=8,
                max_prompt_length=16,
                kv_cache_size=32,
                data_type=jnp.bfloat16,
            ),
            training_config=tunix.RLTrainingConfig(
                actor_optimizer=optax.adam(1e-6), max_steps=steps, eval_every_n_steps=1000
            ),
        ),
    )
    algorithm = tunix.GRPOConfig(num_generations=4, num_iterations=1, beta=0.0)
    learner = tunix.GRPOLearner(rl_engine=cluster, algo_config=algorithm, reward_fns=reward)
    learner.train([{"prompts": np.array([PROMPTS[n % len(PROMPTS)]])} for n in range(steps)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8)
    steps = parser.parse_args().steps
    context, rows = multiprocessing.get_context("spawn"), []
    ours, theirs = context.Pipe()
    with tempfile.TemporaryDirectory() as url:
        server = context.Process(target=serve, args=(url, theirs), daemon=True)
        server.start()
        theirs.close()
        train(timed_engine(url, ours, rows), steps)
        ours.send(None)
        server.join()
    print(
        f"All {len(rows)} versions were bit-identical. Medians after the first delta, in seconds:"
    )
    for name in rows[-1]:
        print(f"  {name:18} {statistics.median(row[name] for row in rows[1:]):.3f}")


if __name__ == "__main__":
    main()
