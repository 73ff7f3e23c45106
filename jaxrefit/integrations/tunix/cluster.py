"""Publishing from Tunix's ``RLCluster``, for an engine of ours or for any other.

This module imports Tunix.
"""

import inspect
import logging
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx
from tunix.rl.rl_cluster import RLCluster
from tunix.rl.rollout.base_rollout import RolloutConfig

import jaxrefit as jr
from jaxrefit.integrations.tunix.steps import StepPublisher

logger = logging.getLogger(__name__)


class ClusterPublisher:
    """Publishes a cluster's actor, and logs what that costs in the cluster's metrics.

    Args:
        only: The kinds of variable to publish. None is the whole actor, since an ``export`` may
            need the base as well as the adapters.
    """

    def __init__(
        self, cluster: RLCluster, publisher: jr.Publisher, only: tuple[Any, ...] | None = None
    ) -> None:
        self.steps = StepPublisher(publisher)
        self.step = current_step(cluster)
        self._cluster = cluster
        self._only = only
        self._updates = cluster.actor_trainer.train_steps  # At the last sync.

    def start(self) -> None:
        self.steps.start(self.weights(), self.step)

    def publish(self, step: int) -> None:
        self.steps.publish(self.weights(), step)
        self.step = step
        self._updates = self._cluster.actor_trainer.train_steps

    def insist(self, max_lag: int, timeout: float) -> None:
        self.steps.insist(self.weights(), self.step, max_lag, timeout)

    def weights(self) -> Any:
        actor = self._cluster.actor_trainer.model
        if any(leaf.is_deleted() for leaf in jax.tree.leaves(nnx.state(actor, nnx.Param))):
            # On the actor's own devices, `vanilla_v2` borrows the only copy of the weights.
            self._cluster.release_rollout_for_training()
        if self._only is not None:
            return in_memory(nnx.state(actor, self._only), "device")
        graph, state = nnx.split(actor)
        return nnx.merge(graph, in_memory(state, "device"))

    def log(self, *others: Mapping[str, float]) -> None:
        """Gives Tunix the numbers of the uploads that have ended, and some others."""
        for numbers in [*self.steps.take_metrics(), *others]:
            metrics = {f"refit/{name}": (value, _last) for name, value in numbers.items()}
            self._cluster.buffer_metrics(metrics)

    def report(self) -> jr.PublishReport | None:
        self.steps.wait()
        return self.steps.newest

    def finish(self) -> None:
        """Waits for the last upload. It raises nothing, since Tunix saves its checkpoint next."""
        try:
            if not self.steps.wait() and self._cluster.actor_trainer.train_steps == self._updates:
                self.steps.send_again(self.weights(), self.step)
            is_stored = self.steps.wait()
        except jr.RefitError:  # The publisher has logged it.
            is_stored = False
        if not is_stored:
            logger.error("The run has ended, and the store lacks its step %d.", self.step)


class PublishingCluster(RLCluster):
    """The cluster that ``publishing_cluster`` describes."""

    def __init__(self, publisher: jr.Publisher, **arguments: Any) -> None:
        self._publishing: ClusterPublisher | None = None
        super().__init__(**arguments)
        self._publishing = ClusterPublisher(self, publisher)
        self._publishing.start()

    @property
    def report(self) -> jr.PublishReport | None:
        """The report of the newest version, once its upload has ended."""
        return None if self._publishing is None else self._publishing.report()

    @property
    def global_steps(self) -> int:
        return self._global_steps

    @global_steps.setter
    def global_steps(self, step: int) -> None:
        # If the sampler shares the actor's arrays, a learner only counts the step, with no sync.
        if self._publishing is not None and step > self._publishing.step:
            self._publish(step)
        self._global_steps = step

    def sync_weights(self, *, increment_global_steps: bool = True) -> None:
        self._publish(current_step(self) + increment_global_steps)
        super().sync_weights(increment_global_steps=increment_global_steps)

    def close(self) -> None:
        if self._publishing is not None:
            self._publishing.finish()
            self._publishing.log()
        super().close()

    def _publish(self, step: int) -> None:
        if self._publishing is not None:  # Tunix also syncs while it builds a restored cluster.
            self._publishing.publish(step)
            self._publishing.log()


def current_step(cluster: RLCluster) -> int:
    """A restored cluster counts from 0 until a learner is made."""
    return max(getattr(cluster, "global_steps", 0), cluster.actor_trainer.restored_global_step())


def cluster_being_built() -> RLCluster:
    """Tunix gives an engine neither the step nor the metrics, so it must find its cluster."""
    arguments = _running_call(RLCluster.__init__)
    if arguments is None:
        raise jr.InputError(
            "rollout_engine: an engine that publishes needs its cluster, for the training step. "
            "Pass it as ClusterConfig(rollout_engine=...), and let RLCluster make it."
        )
    return arguments["self"]


def step_being_synced(cluster: RLCluster) -> int | None:
    """Within an engine's ``update_params``, the step of its weights, or None if they are not new.

    Tunix also makes that call right after it has built the engine from a checkpoint, and to give
    back the last sync's weights to an engine that shares the actor's devices.
    """
    is_restoring = _running_call(RLCluster.maybe_restore_rollout_for_generation) is not None
    if is_restoring or _running_call(RLCluster.__init__) is not None:
        return None
    arguments = _running_call(RLCluster.sync_weights)
    ends_a_step = arguments is not None and arguments["increment_global_steps"]
    return current_step(cluster) + ends_a_step


def rollout_configs(cluster: RLCluster) -> list[RolloutConfig]:
    configs = cluster.cluster_config.rollout_config
    return list(configs.values()) if isinstance(configs, dict) else [configs]


def refuse_routes(actor: nnx.Module, config: RolloutConfig) -> None:
    if config.return_routed_experts and getattr(getattr(actor, "config", None), "num_experts", 0):
        raise jr.InputError(
            "return_routed_experts: expected False. Tunix's RLCluster.generate drops the routes "
            "that an engine returns, so the learner would train without replaying them."
        )


def in_memory(state: nnx.State, kind: str) -> nnx.State:
    """With ``offload_to_cpu``, the weights of both sides wait in host memory between their uses."""

    def move(leaf: jax.Array) -> jax.Array:
        if leaf.sharding.memory_kind == kind:
            return leaf
        return jax.device_put(leaf, leaf.sharding.with_memory_kind(kind))

    return jax.tree.map(move, state)


def _running_call(method: Callable[..., Any]) -> dict[str, Any] | None:
    """The variables of the call of ``method`` that led here, if one did."""
    code = inspect.unwrap(method).__code__
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return None if frame is None else dict(frame.f_locals)


def _last(values: np.ndarray) -> Any:
    """Two uploads may end within one step, and the mean of their versions would mean nothing."""
    return values[-1]
