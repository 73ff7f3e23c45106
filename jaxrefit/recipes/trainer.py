"""The trainer: learns on float32 master weights and publishes them in the served form."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh

import jaxrefit as jr

from .config import RunConfig
from .fingerprint import fingerprint
from .grpo import Learner, group_advantages, route_gap, score
from .models import as_served, export_of, trainer_base, with_adapters
from .resume import Checkpoints
from .sampler import Samples


class Trainer:
    """Its methods take and return JSON values, so that another process can call them."""

    def __init__(self, config: RunConfig, mesh: Mesh, store: str) -> None:
        self._config, self._mesh = config, mesh
        base = trainer_base(config, mesh)
        if config.checkpoint is not None:
            self._checkpoints = Checkpoints(config, jr.digest(base))
        self.model = with_adapters(base, config)
        training = config.training
        optimizer = optax.chain(
            optax.clip_by_global_norm(training.max_grad_norm),
            optax.adamw(training.learning_rate, weight_decay=training.weight_decay),
        )
        self._learner = Learner(
            self.model,
            optimizer,
            mesh=mesh,
            temperature=config.sampling.temperature,
            clip=training.clip,
            trained=nnx.Param if config.lora is None else nnx.LoRAParam,
        )
        self._served_dtype = jnp.dtype(config.refit.dtype)
        self._publisher = jr.Publisher(
            store,
            export=export_of(config),
            dtype=self._served_dtype,
            codec=config.refit.codec,
            anchor_every=config.refit.anchor_every,
        )

    def learn(
        self,
        tokens: list,
        mask: list,
        logprobs: list,
        rewards: list,
        routes: list | None = None,
        keys: list[str] | None = None,
    ) -> dict[str, Any]:
        """Takes one GRPO step on what `Rollout.sample` returned."""
        samples = Samples(
            np.array(tokens, np.int32), np.array(mask, bool), np.array(logprobs, np.float32)
        )
        advantages = group_advantages(np.array(rewards))
        if routes is None or keys is None:
            results = {"loss": self._learner.step(samples, advantages.ravel())}
        else:
            experts = self.model.config.num_local_experts
            captured = jr.routing.finish_routes(routes, samples.mask, num_experts=experts)
            results = self._learn_routed(samples, advantages.ravel(), captured, keys)
        return results | {"varied_groups": int(advantages.any(axis=1).sum())}

    def _learn_routed(
        self, samples: Samples, advantages: np.ndarray, routes: np.ndarray, keys: list[str]
    ) -> dict[str, Any]:
        """Scores the samples, learns from them, and measures how far both were from the rollout.

        The trace calls do nothing unless tracing is on.
        """
        replay = self._config.routing is None or self._config.routing.replay
        samples = samples._replace(routes=routes if replay else None)
        data = {"routed_experts": routes, "input_ids": samples.tokens}
        temperature = self._config.sampling.temperature

        jr.routing.trace_tq_fetch_payload(stage="prev_lp", keys=keys, data=data, mask=samples.mask)
        with jr.routing.maybe_r3_trace_stage("prev-logprob", enabled=replay):
            logprobs, used = score(self.model, samples, mesh=self._mesh, temperature=temperature)
            jr.routing.trace_replay(routes=routes, used=used)

        jr.routing.trace_tq_fetch_payload(stage="train", keys=keys, data=data, mask=samples.mask)
        with jr.routing.maybe_r3_trace_stage("train", enabled=replay):
            loss = self._learner.step(samples, advantages)
            jr.routing.trace_replay(routes=routes, used=self._learner.used_routes, backward=True)

        gap = route_gap(samples._replace(routes=routes), logprobs, self._learner.used_routes)
        return {"loss": loss, "rerouted": gap.differing, "logprob_gap": gap.mean_logprob_gap}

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
        return fingerprint(as_served(self.model, self._config), self._served_dtype)

    def save(self, step: int, wait: bool = False) -> None:
        """Starts a checkpoint of `step`, and with `wait` returns only once it is durable."""
        self._checkpoints.save(step, self._learner.state)
        if wait:
            self._checkpoints.wait()

    def resume(self) -> dict[str, Any]:
        """Loads the newest checkpoint. Returns its step, or 0, and the keys that changed since."""
        if (step := self._checkpoints.latest()) is None:
            return {"step": 0, "changed": []}
        changed = self._checkpoints.changed_keys(step)
        self._learner.state = self._checkpoints.replace(step, self._learner.state)
        return {"step": step, "changed": changed}
