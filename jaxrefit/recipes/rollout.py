"""The rollout: follows the published weights, samples from them and scores the samples."""

import secrets
import statistics
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

import jaxrefit as jr

from .config import RunConfig
from .hub import model_directory, read_eos_ids
from .models import fingerprint, make_mesh, rollout_model
from .sampler import Samples, generate
from .tasks import Problem, make_task

_GREEDY_TEMPERATURE = 1e-6  # It picks the likeliest token, with the program that sampling uses.


def build(config: dict[str, Any], store: str) -> "Rollout":
    """The rollout of a worker process."""
    settings = RunConfig.model_validate(config)
    return Rollout(settings, make_mesh("rollout", settings.rollout), store)


class Rollout:
    """Its methods take and return JSON values, so that another process can call them."""

    def __init__(self, config: RunConfig, mesh: Mesh, store: str) -> None:
        self._config, self._mesh = config, mesh
        architecture = config.model.architecture()
        self._task = make_task(config, architecture.vocab_size)
        longest = self._task.width + config.sampling.max_new_tokens
        limit = architecture.max_position_embeddings
        if config.task.file is not None and limit is not None and longest > limit:
            raise jr.RefitError(
                f"sampling.max_new_tokens: expected at most {limit} tokens, the model's context, "
                f"in a prompt and its completion, found {self._task.width} + "
                f"{config.sampling.max_new_tokens}. Lower it, or shorten the prompts."
            )
        self.model = rollout_model(config, mesh)
        name = config.model.name
        self._eos_ids = () if name is None else read_eos_ids(model_directory(name))
        self._name = secrets.token_hex(4)  # Runs may share the directory of a trace.
        self._subscriber = jr.Subscriber(store)
        self._background = ThreadPoolExecutor(1)
        self._pending: tuple[list[Problem], Future[tuple[Samples, float]]] | None = None

    def prefetch(self, version: int) -> None:
        """Starts to download `version`. The model is untouched, so sampling can go on."""
        self._subscriber.prefetch(version=version)

    def pull(self, version: int) -> dict[str, Any]:
        """Brings the model to `version`, in place."""
        assert self._pending is None, "A pull would donate the weights that are being sampled from."
        start = time.perf_counter()
        if self._config.sends_adapters:
            adapters = nnx.state(self.model, nnx.LoRAParam)
            nnx.update(self.model, self._subscriber.pull(adapters, version=version, donate=True))
        else:
            self._subscriber.pull(self.model, version=version, donate=True)
        jax.block_until_ready(self.model)
        return {"pull_seconds": time.perf_counter() - start}

    def sample(self, step: int) -> dict[str, Any]:
        """Samples and scores the batch of `step`."""
        self.start_sampling(step)
        return self.finish_sampling()

    def start_sampling(self, step: int) -> None:
        """Starts to generate the batch of `step`, in the background.

        All randomness comes from the seed and the step, so there is no state to save.
        """
        sampling = self._config.sampling
        rng = np.random.default_rng([self._config.seed, step])
        drawn = self._task.problems(step, rng)
        problems = [problem for problem in drawn for _ in range(sampling.group_size)]
        seed = int(rng.integers(2**31))
        generating = self._background.submit(self._generate, problems, seed, sampling.temperature)
        self._pending = problems, generating

    def finish_sampling(self) -> dict[str, Any]:
        """Returns `Samples` as lists, their `rewards` (prompts, group size) and what they took.

        Rewards are computed on the main thread, where a user's function can set a signal's timer.
        """
        assert self._pending is not None
        (problems, generating), self._pending = self._pending, None
        samples, seconds = generating.result()
        rewards = np.reshape(_rewards(problems, samples), (self._config.sampling.prompts, -1))
        arrays = {**samples._asdict(), "rewards": rewards}
        batch = {name: array.tolist() for name, array in arrays.items() if array is not None}
        return batch | {"sample_seconds": seconds, "sample_version": self._subscriber.version}

    def trace(self, step: int, tokens: list, mask: list, routes: list) -> list[str]:
        """Names the samples that the trainer is about to get, and traces their routes."""
        keys = [f"{self._name}-step{step}-{row}" for row in range(len(tokens))]
        counted, experts = np.array(mask, bool), self.model.config.num_local_experts
        captured = jr.routing.finish_routes(np.array(routes), counted, num_experts=experts)
        data = {"routed_experts": captured, "input_ids": np.array(tokens, np.int32)}
        jr.routing.trace_rollout_payload(keys=keys, data=data, mask=counted)
        return keys

    def evaluate(self) -> dict[str, Any]:
        """The mean reward of the likeliest completion of each held-out prompt."""
        start, held_out = time.perf_counter(), self._task.held_out
        size = self._config.sampling.prompts * self._config.sampling.group_size
        rewards = []
        for first in range(0, len(held_out), size):
            problems = held_out[first : first + size]
            filled = problems + problems[:1] * (size - len(problems))  # One shape, one compilation.
            samples, _ = self._generate(filled, self._config.seed, _GREEDY_TEMPERATURE)
            rewards += _rewards(problems, samples)
        seconds = time.perf_counter() - start
        return {"held_out_reward": statistics.mean(rewards), "evaluation_seconds": seconds}

    def fingerprint(self) -> str:
        """The SHA-256 of the weights as they are held, with no cast."""
        return fingerprint(self.model)

    def _generate(
        self, problems: list[Problem], seed: int, temperature: float
    ) -> tuple[Samples, float]:
        start = time.perf_counter()
        samples = generate(
            self.model,
            [problem.prompt for problem in problems],
            jax.random.key(seed),
            mesh=self._mesh,
            max_new_tokens=self._config.sampling.max_new_tokens,
            temperature=temperature,
            eos_ids=self._eos_ids,
            min_width=self._task.width,
        )
        return samples, time.perf_counter() - start


def _rewards(problems: list[Problem], samples: Samples) -> list[float]:
    completions = samples.completions()[: len(problems)]
    return [problem.reward(tokens) for problem, tokens in zip(problems, completions, strict=True)]
