"""Group Relative Policy Optimization: advantages, the loss, and a donating train step."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh

import jaxrefit as jr

from .decoder import Decoder
from .layout import shard_batch
from .sampler import Samples, logprobs_of


def group_advantages(rewards: np.ndarray) -> np.ndarray:
    """Standardizes rewards (prompts, group size) within each group. A tied group gives zeros."""
    centred = rewards - rewards.mean(axis=1, keepdims=True)
    # The mean of equal floats can miss them by a rounding error, which the division would blow up.
    varied = np.ptp(rewards, axis=1, keepdims=True) > 0
    spread = rewards.std(axis=1, keepdims=True)
    return np.divide(centred, spread, out=np.zeros(rewards.shape), where=varied).astype(np.float32)


def completion_logprobs(model: Decoder, samples: Samples, *, temperature: float) -> jax.Array:
    """The model's log-probabilities (B, N) of the completions, along their routes if any."""
    count = samples.logprobs.shape[1]
    tokens, mask = jnp.asarray(samples.tokens), jnp.asarray(samples.mask)
    routes = None if samples.routes is None else samples.routes[:, :-1]
    with jr.routing.replay_routes(model, routes):
        features, _ = model.features(tokens[:, :-1], mask[:, :-1])
    logits = model.logits(features[:, -count:]) / temperature
    return logprobs_of(logits, tokens[:, -count:])


def score(
    model: Decoder, samples: Samples, *, mesh: Mesh, temperature: float = 1.0
) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns `completion_logprobs` and the routes taken by all tokens but the last."""
    with jax.set_mesh(mesh):
        return jax.device_get(_score(model, shard_batch(samples, mesh), temperature))


@jax.jit
def _score(model: Decoder, samples: Samples, temperature: float) -> Any:
    with model.record_routes() as recording:
        logprobs = completion_logprobs(model, samples, temperature=temperature)
    return logprobs, recording.routes


def route_gap(samples: Samples, logprobs: np.ndarray, used: Any) -> "jr.routing.RouteGap":
    """How far what `score` returned is from the rollout's samples."""
    return jr.routing.compare_routes(
        samples.routes,
        np.pad(used, [(0, 0), (0, 1), (0, 0), (0, 0)]),  # The last token is never compared.
        mask=samples.mask,
        rollout_logprobs=samples.logprobs,
        trainer_logprobs=logprobs,
        logprob_mask=samples.mask[:, -logprobs.shape[1] :],
    )


def grpo_loss(
    model: Decoder, samples: Samples, advantages: jax.Array, *, temperature: float, clip: float
) -> jax.Array:
    """The clipped policy-gradient loss, averaged over all completion tokens, with no KL term.

    The ratio is taken against the rollout's own log-probabilities, so it also corrects for the
    gap between the served weights and the master weights.
    """
    counted = jnp.asarray(samples.mask)[:, -samples.logprobs.shape[1] :]
    ratio = jnp.exp(completion_logprobs(model, samples, temperature=temperature) - samples.logprobs)
    advantages = advantages[:, None]
    gain = jnp.minimum(ratio * advantages, ratio.clip(1 - clip, 1 + clip) * advantages)
    return -jnp.where(counted, gain, 0).sum() / counted.sum()


class Learner:
    """Updates a model in place. A step donates the `trained` variables and the optimizer state.

    Attributes:
        optimizer_state: What the next step starts from.
        used_routes: The experts that the last step ran, if the model has any.
    """

    def __init__(
        self,
        model: Decoder,
        optimizer: optax.GradientTransformation,
        *,
        mesh: Mesh,
        temperature: float = 1.0,
        clip: float = 0.2,
        trained: type[nnx.Variable] = nnx.Param,
    ) -> None:
        self._model, self._mesh, self._trained = model, mesh, trained
        self.used_routes: jax.Array | None = None
        graph, params = nnx.graphdef(model), nnx.state(model, trained)
        with jax.set_mesh(mesh):
            self.optimizer_state = optimizer.init(params)

        def step(params: Any, state: Any, rest: Any, samples: Samples, advantages: Any) -> Any:
            def loss_of(params: Any) -> tuple[jax.Array, jax.Array | None]:
                model = nnx.merge(graph, params, rest)
                with model.record_routes() as recording:
                    loss = grpo_loss(model, samples, advantages, temperature=temperature, clip=clip)
                return loss, recording.routes

            outputs, gradients = jax.value_and_grad(loss_of, has_aux=True)(params)
            updates, state = optimizer.update(gradients, state, params)
            return optax.apply_updates(params, updates), state, outputs

        # Left to choose, Auto axes may move a leaf, which wastes its donation and recompiles.
        kept = jax.tree.map(lambda leaf: leaf.sharding, (params, self.optimizer_state))
        self._step: Callable[..., Any] = jax.jit(
            step, donate_argnames=("params", "state"), out_shardings=(*kept, None)
        )

    @property
    def state(self) -> dict[str, Any]:
        """All that a step changes."""
        return {"model": nnx.state(self._model, self._trained), "optimizer": self.optimizer_state}

    @state.setter
    def state(self, state: dict[str, Any]) -> None:
        nnx.update(self._model, state["model"])
        self.optimizer_state = state["optimizer"]

    def step(self, samples: Samples, advantages: np.ndarray) -> float:
        """Takes one optimizer step on samples with advantages (B,), and returns the loss."""
        params, rest = nnx.state(self._model, self._trained, ...)
        batch = shard_batch((samples, advantages), self._mesh)
        with jax.set_mesh(self._mesh):
            params, self.optimizer_state, (loss, self.used_routes) = self._step(
                params, self.optimizer_state, rest, *batch
            )
        nnx.update(self._model, params)
        if not np.isfinite(loss):
            raise jr.RefitError(
                f"training diverged: expected a finite loss, found {loss}. Lower the learning rate."
            )
        return float(loss)
