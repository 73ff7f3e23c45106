"""The trainer: learns on float32 master weights and publishes them in the served dtype."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

import jaxrefit as jr

from .config import RunConfig
from .fingerprint import fingerprint
from .grpo import Learner, group_advantages
from .layout import random_decoder
from .pretrained import load_decoder
from .sampler import Samples


class Trainer:
    """Its methods take and return JSON values, so that another process can call them."""

    def __init__(self, config: RunConfig, mesh: Mesh, store: str) -> None:
        if config.model.random is not None:
            self.model = random_decoder(config.model.random.architecture(), mesh, seed=config.seed)
        else:
            self.model = load_decoder(str(config.model.name), mesh, jnp.float32)
        training = config.training
        optimizer = optax.chain(
            optax.clip_by_global_norm(training.max_grad_norm),
            optax.adamw(training.learning_rate, weight_decay=training.weight_decay),
        )
        temperature = config.sampling.temperature
        self._learner = Learner(
            self.model, optimizer, mesh=mesh, temperature=temperature, clip=training.clip
        )
        self._served_dtype = jnp.dtype(config.refit.dtype)
        self._publisher = jr.Publisher(
            store, dtype=self._served_dtype, anchor_every=config.refit.anchor_every
        )

    def learn(self, tokens: list, mask: list, logprobs: list, rewards: list) -> dict[str, Any]:
        """Takes one GRPO step on what `Rollout.sample` returned."""
        samples = Samples(
            np.array(tokens, np.int32), np.array(mask, bool), np.array(logprobs, np.float32)
        )
        advantages = group_advantages(np.array(rewards))
        loss = self._learner.step(samples, advantages.ravel())
        return {"loss": loss, "varied_groups": int(advantages.any(axis=1).sum())}

    def publish(self, step: int) -> dict[str, Any]:
        """Makes the current weights the store's next version."""
        report = self._publisher.publish(self.model, metadata={"step": step})
        return {
            "version": report.version,
            "kind": report.kind,
            "changed": report.changed / report.total,
            "sent_bytes": report.wire_bytes + report.anchor_bytes,
            "dense_bytes": report.dense_bytes,
            "seconds": report.seconds,
        }

    def fingerprint(self) -> str:
        """The SHA-256 of the weights that the rollout ought to hold."""
        return fingerprint(self.model, self._served_dtype)
