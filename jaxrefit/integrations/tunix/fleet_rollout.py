"""A Tunix engine that samples on vLLM servers. This module imports Tunix."""

import functools
import re
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from tunix.generate.utils import left_pad_prompt_tokens, resolve_prompt_tokens
from tunix.rl.rollout import base_rollout

import jaxrefit as jr
from jaxrefit.integrations.tunix.admission import check_server
from jaxrefit.integrations.tunix.cluster import (
    ClusterPublisher,
    cluster_being_built,
    refuse_routes,
    rollout_configs,
    step_being_synced,
)
from jaxrefit.integrations.tunix.requests import request_for, seed_of_sample
from jaxrefit.integrations.tunix.sampling import Batch, Sampling
from jaxrefit.integrations.tunix.servers import Servers


class FleetRollout(base_rollout.BaseRollout):
    """``rollout_engine`` with ``servers``. ``RLCluster`` passes the first four arguments."""

    def __init__(
        self,
        *,
        rollout_actor: nnx.Module,
        tokenizer: Any,
        mesh: Mesh,
        rollout_config: base_rollout.RolloutConfig,
        publisher: jr.Publisher,
        servers: Sequence[str],
        max_lag: int,
        timeout: float,
        update_servers: bool,
        server_options: Mapping[str, Any],
    ) -> None:
        if jax.process_count() > 1:
            raise jr.InputError(
                f"servers: expected a trainer of one process, found {jax.process_count()}, each of "
                "which would get other samples. Use Pathways, or leave servers out."
            )
        self._cluster = cluster_being_built()
        self._tokenizer = tokenizer
        self._max_lag = max_lag
        self._timeout = timeout
        self._lock = threading.Lock()  # A learner may generate on several threads.
        self._batches: list[Batch] = []  # Since the last sync, without their samples.
        self._seeds_used = 0  # Since the last sync.

        requests = []
        for config in rollout_configs(self._cluster):
            refuse_routes(rollout_actor, config)
            requests.append((config.max_prompt_length, request_for(config, self.eos_id(), {})))
        model_config = getattr(rollout_actor, "config", None)
        self._publishing = ClusterPublisher(self._cluster, publisher)
        chain = publisher._chain
        source = {"url": chain.name, **server_options} if update_servers else None
        if source is not None and not re.match(r"/|\w+://", source["url"]):
            raise jr.InputError(
                "servers: expected a URL or an absolute path for them to reach the store by, "
                f"found {source['url']!r}. Pass server_options={{'url': ...}}."
            )
        self._servers = Servers(
            servers,
            self._publishing.steps,
            chain,
            source=source,
            check=functools.partial(
                check_server, model_config=model_config, tokenizer=tokenizer, requests=requests
            ),
            max_lag=max_lag,
            timeout=timeout,
        )

        self._servers.check_all()  # The first version takes the store over, so it comes second.
        self._publishing.start()
        self._servers.start()
        try:
            self._servers.wait_for_first_version()
        except BaseException:
            self._servers.stop()
            raise

    @property
    def report(self) -> jr.PublishReport | None:
        """The newest version's report, once its upload has ended."""
        return self._publishing.report()

    def generate(
        self,
        prompts: list[str] | None,
        rollout_config: base_rollout.RolloutConfig,
        *,
        prompt_token_ids: Sequence[Any] | None = None,
        **extra: Any,
    ) -> base_rollout.RolloutOutput:
        rows = resolve_prompt_tokens(prompts, prompt_token_ids, self._tokenize)
        request = request_for(rollout_config, self.eos_id(), extra)
        requests = []
        for row in rows:
            seed = self._next_seed(rollout_config.seed)
            requests.append(request | {"prompt": row.tolist(), "seed": seed})

        self._servers.start()
        steps = self._publishing.steps
        batch = Sampling(requests, self._servers, steps, self._max_lag, self._timeout).run()
        with self._lock:
            self._batches.append(batch._replace(samples=[]))

        padded, lengths, _ = left_pad_prompt_tokens(
            rows, rollout_config.max_prompt_length, self.pad_id()
        )
        logprobs = [sample.logprobs for sample in batch.samples]
        return base_rollout.RolloutOutput(
            text=[self._tokenizer.decode(sample.tokens.tolist()) for sample in batch.samples],
            logits=None,
            tokens=[sample.tokens for sample in batch.samples],
            left_padded_prompt_tokens=padded,
            logprobs=logprobs if rollout_config.return_logprobs else None,
            prompt_lengths=lengths,
        )

    def get_per_token_logps(
        self, prompt_tokens: jax.Array, completion_tokens: jax.Array
    ) -> jax.Array:
        """As Tunix's own sampler gives them: by the last sync's weights, with no temperature."""
        return self._cluster.get_actor_per_token_logps(
            prompt_tokens, completion_tokens, self.pad_id(), self.eos_id(), temperature=1.0
        )

    def update_params(self, params: nnx.State, filter_types: tuple[Any, ...] | None = None) -> None:
        """Publishes the actor. Without ``filter_types``, Tunix is only offloading."""
        step = None if filter_types is None else step_being_synced(self._cluster)
        if step is None:
            return
        self._servers.start()
        self._publishing.publish(step)
        self._publishing.insist(self._max_lag, self._timeout)
        self._publishing.log(self._take_metrics())

    def pad_id(self) -> int:
        return self._tokenizer.pad_id()

    def eos_id(self) -> int:
        return self._tokenizer.eos_id()

    def model(self) -> None:
        """The weights that sample are on the servers alone."""

    def close(self) -> None:
        self._publishing.finish()
        self._servers.close()

    def _tokenize(self, text: str) -> list[int]:
        start = [self._tokenizer.bos_id()] if self._tokenizer.bos_id() else []
        return self._tokenizer.dedup_bos_ids(start + self._tokenizer.encode(text))

    def _next_seed(self, seed: int | jax.Array | None) -> int | None:
        if seed is None:
            return None
        with self._lock:
            self._seeds_used += 1
            return seed_of_sample(seed, self._publishing.step, self._seeds_used)

    def _take_metrics(self) -> dict[str, float]:
        """The numbers of the step that is ending."""
        with self._lock:
            batches = self._batches
            self._batches = []
            self._seeds_used = 0
        numbers: dict[str, float] = {}
        if batches:
            lags = np.concatenate([batch.lags for batch in batches])
            numbers["lag"] = float(lags.mean())
            numbers["max_lag"] = int(lags.max())
            numbers["repeated_requests"] = sum(batch.repeated for batch in batches)
            numbers["wait_seconds"] = sum(batch.wait_seconds for batch in batches)
        numbers["servers"] = sum(not member.problem for member in self._servers.members)
        updates = self._servers.take_updates()
        if updates:
            numbers["stage_seconds"] = max(update.stage_seconds for update in updates)
            numbers["pause_seconds"] = max(update.pause_seconds for update in updates)
        return numbers
