"""The trainer: learns on float32 master weights, publishes the served form, and checkpoints."""

import hashlib
import json
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh

import jaxrefit as jr

from .config import RunConfig, config_keys
from .data import data_files
from .grpo import Learner, group_advantages, route_gap, score
from .models import as_served, export_of, fingerprint, make_mesh, trainer_base, with_adapters
from .sampler import Samples

_FORMATS = (1, 2)  # Of what the recipe puts in a checkpoint. The second adds the next step's batch.
_BASE = "the digest of the starting weights"
# With another value for one of these, the saved state belongs to another run.
_FIXED = (_BASE, "seed", "model.random", "lora.rank", "lora.alpha", "lora.pattern")


def build(config: dict[str, Any], store: str) -> "Trainer":
    """The trainer of a worker process."""
    settings = RunConfig.model_validate(config)
    return Trainer(settings, make_mesh("trainer", settings.trainer), store)


class Trainer:
    """Its methods take and return JSON values, so that another process can call them."""

    def __init__(self, config: RunConfig, mesh: Mesh, store: str) -> None:
        self._config, self._mesh = config, mesh
        base = trainer_base(config, mesh)
        if config.checkpoint is not None:
            self._checkpoints = Checkpoints(config, jr.digest(base))
        self.model = with_adapters(base, config)
        training = config.training
        reference = None
        if training.kl:  # Adapters leave the base alone, and full training donates it.
            reference = base if config.lora else jax.tree.map(jnp.copy, base)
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
            reference=reference,
            kl=training.kl,
        )
        self._served_dtype = jnp.dtype(config.refit.dtype)
        self._publisher = jr.Publisher(
            store,
            export=export_of(config),
            dtype=self._served_dtype,
            codec=config.refit.codec,
            anchor_every=config.refit.anchor_every,
        )
        self._upload: Future[jr.PublishReport] | None = None

    def learn(self, batch: dict[str, Any], keys: list[str] | None = None) -> dict[str, Any]:
        """Takes one GRPO step on a batch of the rollout. `keys` name its samples in the trace."""
        start = time.perf_counter()
        samples = Samples(
            np.array(batch["tokens"], np.int32),
            np.array(batch["mask"], bool),
            np.array(batch["logprobs"], np.float32),
        )
        advantages = group_advantages(np.array(batch["rewards"]))
        if keys is None:
            results = self._learner.step(samples, advantages.ravel())
        else:
            experts = self.model.config.num_local_experts
            routes = jr.routing.finish_routes(batch["routes"], samples.mask, num_experts=experts)
            results = self._learn_routed(samples, advantages.ravel(), routes, keys)
        varied_groups = int(advantages.any(axis=1).sum())
        return {
            **results,
            "varied_groups": varied_groups,
            "learn_seconds": time.perf_counter() - start,
        }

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
            results = self._learner.step(samples, advantages)
            jr.routing.trace_replay(routes=routes, used=self._learner.used_routes, backward=True)

        gap = route_gap(samples._replace(routes=routes), logprobs, self._learner.used_routes)
        return results | {"rerouted": gap.differing, "logprob_gap": gap.mean_logprob_gap}

    def publish(self, step: int) -> dict[str, Any]:
        """Makes the current weights the store's next version."""
        return _metrics_of(self._publisher.publish(self.model, metadata={"step": step}))

    def start_publishing(self, step: int) -> None:
        """Reads the current weights, and uploads their changes in the background."""
        self._upload = self._publisher.publish_async(self.model, metadata={"step": step})

    def finish_publishing(self) -> dict[str, Any]:
        assert self._upload is not None
        return _metrics_of(self._upload.result())

    def fingerprint(self) -> str:
        """The SHA-256 of the weights that the rollout ought to hold."""
        return fingerprint(as_served(self.model, self._config), self._served_dtype)

    def save(self, step: int, next_batch: dict[str, Any] | None = None, wait: bool = False) -> None:
        """Starts a checkpoint of `step`, and with `wait` returns only once it is durable."""
        self._checkpoints.save(step, self._learner.state, next_batch)
        if wait:
            self._checkpoints.wait()

    def resume(self) -> dict[str, Any]:
        """Loads the newest checkpoint, if there is one.

        Returns its `step` or 0, the keys that have `changed` since, and its `next_batch` or None.
        """
        if (step := self._checkpoints.latest()) is None:
            return {"step": 0, "changed": [], "next_batch": None}
        changed = self._checkpoints.changed_keys(step)
        self._learner.state, next_batch = self._checkpoints.load(step, self._learner.state)
        return {"step": step, "changed": changed, "next_batch": next_batch}


def _metrics_of(report: "jr.PublishReport") -> dict[str, Any]:
    return {
        "version": report.version,
        "kind": report.kind,
        "changed": report.changed / report.total,
        "sent_bytes": report.wire_bytes + report.anchor_bytes,
        "dense_bytes": report.dense_bytes,
        "publish_seconds": report.seconds,
    }


class Checkpoints:
    """What a run needs to go on: the trained variables, the optimizer's state and the settings.

    Prompts and samples follow from the seed and the step, so there is no other state. The one
    exception is `lag: 1`, where the next batch came from weights that are no longer there.
    `base_digest` is the digest of the model that the run started from.
    """

    def __init__(self, config: RunConfig, base_digest: str) -> None:
        assert config.checkpoint is not None
        self._directory = config.checkpoint.directory
        self._checkpointer = jr.Checkpointer(self._directory, keep=config.checkpoint.keep)
        if "://" not in self._directory:  # The Checkpointer has already tried a bucket.
            _check_writable(self._directory)
        self._settings = _settings_of(config) | {_BASE: base_digest}

    def latest(self) -> int | None:
        return self._checkpointer.latest_step()

    def save(self, step: int, state: dict[str, Any], next_batch: dict[str, Any] | None) -> None:
        """Writes in the background. The caller may donate `state` once this returns."""
        content = {"format": 1, "settings": json.dumps(self._settings), "state": state}
        if next_batch is not None:
            text = np.frombuffer(json.dumps(next_batch).encode(), np.uint8)
            content |= {"format": 2, "next_batch": text, "next_batch_bytes": len(text)}
        self._checkpointer.save(step, content)

    def wait(self) -> None:
        self._checkpointer.wait()

    def changed_keys(self, step: int) -> list[str]:
        """The keys that had other values at `step`. It raises if that was another run."""
        # A checkpoint lacks the keys that were added after it was written.
        fields = config_keys().items()
        defaults = {
            ".".join(k): x.default for k, x in fields if isinstance(x.default, str | int | float)
        }
        old, new = defaults | json.loads(self._header(step)["settings"]), defaults | self._settings
        changed = [key for key in old | new if old.get(key) != new.get(key)]
        for key in sorted(changed, key=lambda key: key == _BASE):  # A key says more than a digest.
            if key.startswith(_FIXED):
                raise jr.RefitError(
                    f"{self._directory}: step {step} is of another run. {key}: it has "
                    f"{json.dumps(old.get(key))}, and this config gives {json.dumps(new.get(key))}"
                    ". Restore the setting to resume, or choose another checkpoint.directory."
                )
        return changed

    def load(
        self, step: int, state: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any] | None]:
        """Frees `state`, and returns that of `step` with the same shardings, and its next batch."""

        def free(leaf: jax.Array) -> jax.ShapeDtypeStruct:
            shape = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding)
            leaf.delete()
            return shape

        batch_bytes = self._header(step)["next_batch_bytes"]
        target = {"format": 0, "settings": "", "state": jax.tree.map(free, state)}
        if batch_bytes:
            target |= {"next_batch": np.zeros(batch_bytes, np.uint8), "next_batch_bytes": 0}
        stored = self._checkpointer.load(target, step=step)
        return stored["state"], json.loads(stored["next_batch"].tobytes()) if batch_bytes else None

    def _header(self, step: int) -> dict[str, Any]:
        target = {"format": 0, "settings": "", "next_batch_bytes": 0}
        header = self._checkpointer.load(target, step=step, strict="ignore_all")
        if header["format"] not in _FORMATS:
            found = f"format {header['format']}" if header["format"] else "something else"
            raise jr.RefitError(
                f"{self._directory}: step {step}: expected a checkpoint of `jaxrefit run` in "
                f"format 1 or 2, found {found}. Choose another checkpoint.directory."
            )
        return header


def _check_writable(directory: str) -> None:
    """Finds out now, rather than after hours of training."""
    try:
        Path(directory).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise jr.RefitError(
            f"checkpoint.directory: cannot write in {directory}: {error.strerror}"
        ) from error


def _settings_of(config: RunConfig) -> dict[str, Any]:
    """The config by dotted key. Inputs count by their content, since paths differ by machine."""
    settings = dict(_flattened(config.model_dump(mode="json", exclude={"model": {"name"}})))
    for key in settings.keys() & {"task.file", "evaluation.file"}:
        settings[key] = " ".join(_sha256(file) for file in data_files(settings[key]))
    source, _, function = config.task.reward.rpartition(":")
    if source.endswith(".py"):
        settings["task.reward"] = f"{_sha256(source)}:{function}"
    return settings


def _sha256(path: str | Path) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _flattened(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            # Variables for a process may hold secrets, which have no place in a checkpoint.
            yield from () if key == "env" else _flattened(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", value
