"""The rollout: follows the published weights, samples from them and scores the samples."""

import secrets
import time
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

import jaxrefit as jr

from .config import RunConfig
from .fingerprint import fingerprint
from .hub import model_directory
from .models import rollout_model
from .pretrained import read_eos_ids
from .sampler import generate
from .tasks import Addition, Counting, Task


class Rollout:
    """Its methods take and return JSON values, so that another process can call them."""

    def __init__(self, config: RunConfig, mesh: Mesh, store: str) -> None:
        self._config, self._mesh = config, mesh
        self.model = rollout_model(config, mesh)
        name = config.model.name
        self._eos_ids = () if name is None else read_eos_ids(model_directory(name))
        self._task = _task_of(config, self.model.config.vocab_size)
        self._name = secrets.token_hex(4)  # Runs may share the directory of a trace.
        self._subscriber = jr.Subscriber(store)

    def pull(self, version: int) -> dict[str, Any]:
        """Brings the model to `version`, in place."""
        start = time.perf_counter()
        if self._config.sends_adapters:
            adapters = jr.split_lora_params(self.model)
            nnx.update(self.model, self._subscriber.pull(adapters, version=version, donate=True))
        else:
            self._subscriber.pull(self.model, version=version, donate=True)
        jax.block_until_ready(self.model)
        return {"seconds": time.perf_counter() - start}

    def sample(self, step: int) -> dict[str, Any]:
        """Returns `Samples` as lists, with their rewards (prompts, group size).

        All randomness comes from the seed and the step, so there is no state to save.
        """
        sampling, seed = self._config.sampling, self._config.seed
        rng = np.random.default_rng([seed, step])
        drawn = [self._task.draw(rng) for _ in range(sampling.prompts)]
        problems = [problem for problem in drawn for _ in range(sampling.group_size)]
        samples = generate(
            self.model,
            [problem.prompt for problem in problems],
            jax.random.key(rng.integers(2**31)),
            mesh=self._mesh,
            max_new_tokens=sampling.max_new_tokens,
            temperature=sampling.temperature,
            eos_ids=self._eos_ids,
            min_width=self._task.width,
        )
        answers = zip(problems, samples.completions(), strict=True)
        rewards = np.reshape([p.reward(answer) for p, answer in answers], (sampling.prompts, -1))
        arrays = {**samples._asdict(), "rewards": rewards}
        batch = {name: array.tolist() for name, array in arrays.items() if array is not None}
        if samples.routes is not None:
            batch["keys"] = [f"{self._name}-step{step}-{row}" for row in range(len(problems))]
            data = {"routed_experts": samples.routes, "input_ids": samples.tokens}
            jr.routing.trace_rollout_payload(keys=batch["keys"], data=data, mask=samples.mask)
        return batch

    def fingerprint(self) -> str:
        """The SHA-256 of the weights as they are held, with no cast."""
        return fingerprint(self.model)


def _task_of(config: RunConfig, vocab_size: int) -> Task:
    task = config.task
    if task.name == "counting":
        return Counting(vocab_size)
    assert config.model.name is not None and task.prompt is not None and task.largest is not None
    tokenizer = model_directory(config.model.name) / "tokenizer.json"
    return Addition(tokenizer, template=task.prompt, largest=task.largest)
