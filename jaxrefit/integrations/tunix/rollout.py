"""Tunix's own sampler, with jaxrefit to bring it the actor's weights. This module imports Tunix."""

import threading
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, Sharding
from jax.typing import DTypeLike
from tunix.rl import reshard
from tunix.rl.rollout import base_rollout, vanilla_rollout
from tunix.sft.utils import is_lora_enabled

import jaxrefit as jr
from jaxrefit import export as ex
from jaxrefit.integrations.tunix.cluster import (
    ClusterPublisher,
    cluster_being_built,
    in_memory,
    refuse_routes,
    step_being_synced,
)


class RefitRollout(vanilla_rollout.VanillaRollout):
    """``rollout_engine`` without ``servers``. ``RLCluster`` passes the first four arguments."""

    def __init__(
        self,
        *,
        rollout_actor: nnx.Module,
        tokenizer: Any,
        mesh: Mesh,
        rollout_config: base_rollout.RolloutConfig,
        url: Any,
        publisher: jr.Publisher | None,
        options: Mapping[str, Any],
    ) -> None:
        if not hasattr(rollout_actor, "config"):
            raise jr.InputError(
                "rollout_engine: expected an actor with a config, which Tunix's sampler needs, "
                f"found {type(rollout_actor).__name__}."
            )
        refuse_routes(rollout_actor, rollout_config)
        self._actor = rollout_actor
        self._tokenizer = tokenizer
        self._lock = threading.Lock()  # A sync donates the arrays that a generation reads.
        self._start_sampler(
            _copy_to_mesh(rollout_actor, mesh, rollout_config.data_type),
            rollout_config.kv_cache_size,
        )
        synced = (nnx.LoRAParam if is_lora_enabled(rollout_actor) else nnx.Param,)
        params = nnx.state(rollout_actor, synced)
        served = nnx.state(self.model(), synced)
        self._cast = None if _dtypes(params) == _dtypes(served) else ex.conform(served)

        self._publishing: ClusterPublisher | None = None
        if url is not None:
            publisher = jr.Publisher(url, export=self._cast, **options)
        if publisher is not None:
            self._cluster = cluster_being_built()
            only = None if url is None else synced
            self._publishing = ClusterPublisher(self._cluster, publisher, only)
            self._publishing.start()

    @property
    def report(self) -> jr.PublishReport | None:
        """The newest version's report, once its upload has ended. None if nothing is published."""
        return None if self._publishing is None else self._publishing.report()

    def generate(
        self, prompts: list[str] | None, rollout_config: base_rollout.RolloutConfig, **options: Any
    ) -> base_rollout.RolloutOutput:
        with self._lock:
            # An engine is made from the config for training. The one for evaluation comes here.
            if rollout_config.kv_cache_size > self._cache_size:
                self._start_sampler(self.model(), rollout_config.kv_cache_size)
            return super().generate(prompts, rollout_config, **options)

    def get_per_token_logps(self, *arguments: Any, **options: Any) -> jax.Array:
        with self._lock:
            return super().get_per_token_logps(*arguments, **options)

    def update_params(self, params: nnx.State, filter_types: tuple[Any, ...] | None = None) -> None:
        """Brings the sampler to ``params``: all the actor's parameters, or its adapters alone."""
        with self._lock:
            model = self.model()  # It shares its variables with the sampler.
            if filter_types is None:  # This is no sync: Tunix has offloaded or loaded the sampler.
                nnx.update(model, params)
                return
            served = nnx.state(model, filter_types)
            memory_kind = jax.tree.leaves(served)[0].sharding.memory_kind
            served = jr.copy_weights(
                in_memory(params, "device"),
                in_memory(served, "device"),
                export=self._cast,
                donate=True,
            )
            nnx.update(model, in_memory(served, memory_kind))
        if self._publishing is not None:
            step = step_being_synced(self._cluster)
            if step is not None:
                self._publishing.publish(step)
                self._publishing.log()

    def close(self) -> None:
        if self._publishing is not None:
            self._publishing.finish()

    def _start_sampler(self, model: nnx.Module, cache_size: int) -> None:
        config = self._actor.config  # type: ignore[attr-defined]
        cache = base_rollout.CacheConfig(
            cache_size=cache_size,
            num_layers=config.num_layers,
            num_kv_heads=config.num_kv_heads,
            head_dim=config.head_dim,
        )
        super().__init__(model, self._tokenizer, cache)
        self._cache_size = cache_size


def _copy_to_mesh(actor: nnx.Module, mesh: Mesh, dtype: DTypeLike | None) -> nnx.Module:
    """The trainer donates its arrays at each step, so the copy shares none of them."""
    graph, state = nnx.split(actor)
    if mesh.empty:
        shardings = jax.tree.map(lambda x: x.sharding, state)
    else:
        shardings = reshard.get_shardings_on_mesh(state, mesh, "device")

    def copy(leaf: jax.Array, sharding: Sharding) -> jax.Array:
        if dtype is not None and jnp.issubdtype(leaf.dtype, jnp.floating):
            leaf = leaf.astype(dtype)
        # To change a sharding, JAX reuses the shards that are in place whatever may_alias says.
        return jax.device_put(jax.device_put(leaf, leaf.sharding, may_alias=False), sharding)

    return nnx.merge(graph, jax.tree.map(copy, state, shardings))


def _dtypes(state: nnx.State) -> list[Any]:
    return [leaf.dtype for leaf in jax.tree.leaves(state)]
