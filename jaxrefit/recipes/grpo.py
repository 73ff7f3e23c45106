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


def grpo_loss(
    model: Decoder, samples: Samples, advantages: jax.Array, *, temperature: float, clip: float
) -> jax.Array:
    """The clipped policy-gradient loss, averaged over all completion tokens, with no KL term.

    The ratio is taken against the rollout's own log-probabilities, so it also corrects for the
    gap between the served weights and the master weights.
    """
    count = samples.logprobs.shape[1]
    tokens, mask = jnp.asarray(samples.tokens), jnp.asarray(samples.mask)
    features, _ = model.features(tokens[:, :-1], mask[:, :-1])
    logits = model.logits(features[:, -count:]) / temperature
    ratio = jnp.exp(logprobs_of(logits, tokens[:, -count:]) - samples.logprobs)
    advantages = advantages[:, None]
    gain = jnp.minimum(ratio * advantages, ratio.clip(1 - clip, 1 + clip) * advantages)
    return -jnp.where(mask[:, -count:], gain, 0).sum() / mask[:, -count:].sum()


class Learner:
    """Updates a model in place. Each step donates its parameters and the optimizer's state."""

    def __init__(
        self,
        model: Decoder,
        optimizer: optax.GradientTransformation,
        *,
        mesh: Mesh,
        temperature: float = 1.0,
        clip: float = 0.2,
    ) -> None:
        self._model, self._mesh = model, mesh
        graph, params = nnx.graphdef(model), nnx.state(model, nnx.Param)
        with jax.set_mesh(mesh):
            self.optimizer_state = optimizer.init(params)

        def step(params: Any, state: Any, rest: Any, samples: Samples, advantages: Any) -> Any:
            def loss_of(params: Any) -> jax.Array:
                model = nnx.merge(graph, params, rest)
                return grpo_loss(model, samples, advantages, temperature=temperature, clip=clip)

            loss, gradients = jax.value_and_grad(loss_of)(params)
            updates, state = optimizer.update(gradients, state, params)
            return optax.apply_updates(params, updates), state, loss

        # Left to choose, Auto axes may move a leaf, which wastes its donation and recompiles.
        kept = jax.tree.map(lambda leaf: leaf.sharding, (params, self.optimizer_state))
        self._step: Callable[..., Any] = jax.jit(
            step, donate_argnames=("params", "state"), out_shardings=(*kept, None)
        )

    def step(self, samples: Samples, advantages: np.ndarray) -> float:
        """Takes one optimizer step on samples with advantages (B,), and returns the loss."""
        params, rest = nnx.state(self._model, nnx.Param), nnx.state(self._model, nnx.Not(nnx.Param))
        batch = shard_batch((samples, advantages), self._mesh)
        with jax.set_mesh(self._mesh):
            params, self.optimizer_state, loss = self._step(
                params, self.optimizer_state, rest, *batch
            )
        nnx.update(self._model, params)
        if not np.isfinite(loss):
            raise jr.RefitError(
                f"training diverged: expected a finite loss, found {loss}. Lower the learning rate."
            )
        return float(loss)
