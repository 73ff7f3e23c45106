"""How far a trainer is from its rollout: in experts, and in log-probabilities."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrefit.arrays.transfers import integers, on_host
from jaxrefit.core.errors import InputError
from jaxrefit.core.reports import Table, Tabular
from jaxrefit.routing.routes import check_shape, checked_mask, fed_tokens, is_fallback


@dataclasses.dataclass(frozen=True, kw_only=True)
class RouteGap(Tabular):
    """The result of ``compare_routes``. It prints as a table.

    Attributes:
        tokens: The tokens that were compared.
        differing: The share of them whose experts differ in at least one layer.
        differing_by_layer: For each layer, the share of its captured rows that differ.
        fallback: The share of rows that the rollout did not capture, and so were not compared.
        mean_logprob_gap: The mean absolute difference of log-probabilities, if they were given.
        max_logprob_gap: The largest such difference.
        kl: An estimate of KL(rollout || trainer): the mean of r - 1 - log r, for the ratio r of the
            trainer's probability to the rollout's.
    """

    tokens: int
    differing: float
    differing_by_layer: tuple[float, ...]
    fallback: float
    mean_logprob_gap: float | None = None
    max_logprob_gap: float | None = None
    kl: float | None = None

    def _table(self) -> Table:
        rows = [("tokens", f"{self.tokens:,}"), ("differ in any layer", f"{self.differing:.2%}")]
        for n, share in enumerate(self.differing_by_layer, 1):
            rows.append((f"differ in MoE layer {n}", f"{share:.2%}"))
        rows.append(("rows not captured", f"{self.fallback:.2%}"))
        gaps = {
            "mean log-probability gap": self.mean_logprob_gap,
            "max log-probability gap": self.max_logprob_gap,
            "KL estimate": self.kl,
        }
        return Table(rows + [(name, f"{x:.3g}") for name, x in gaps.items() if x is not None])


def compare_routes(
    rollout: ArrayLike,
    trainer: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    rollout_logprobs: ArrayLike | None = None,
    trainer_logprobs: ArrayLike | None = None,
    logprob_mask: ArrayLike | None = None,
) -> RouteGap:
    """Measures how often two sets of routes (B, S, L, K) pick different experts, in any order.

    Args:
        rollout: The routes that the rollout captured. Rows of -1 are left out.
        trainer: The routes that the trainer used, from ``record_routes``.
        mask: (B, S), false at padding. Each sample's last token is left out, as it has no route.
        rollout_logprobs: The log-probabilities of the sampled tokens, in any shape.
        trainer_logprobs: The trainer's for the same tokens.
        logprob_mask: Which log-probabilities count. Without it, all do.
    """
    rollout = integers("rollout", rollout, "BSLK")
    trainer = check_shape("trainer", integers("trainer", trainer), rollout.shape, "rollout")
    shape = rollout.shape[:2]
    fed = fed_tokens(np.ones(shape, bool) if mask is None else checked_mask("mask", mask, shape))
    rollout, trainer = rollout[fed], trainer[fed]
    captured = ~is_fallback(rollout)
    if not captured.any():
        raise InputError("rollout: expected at least one captured route to compare, found none.")
    differs = captured & (np.sort(rollout) != np.sort(trainer)).any(axis=-1)
    tokens = int(captured.any(axis=1).sum())
    with np.errstate(invalid="ignore"):  # A layer with no captured row has a share of NaN.
        by_layer = differs.sum(axis=0) / captured.sum(axis=0)
    return RouteGap(
        tokens=tokens,
        differing=float(differs.any(axis=1).sum() / tokens),
        differing_by_layer=tuple(by_layer.tolist()),
        fallback=float((~captured).mean()),
        **_logprob_gaps(rollout_logprobs, trainer_logprobs, logprob_mask),
    )


def _logprob_gaps(rollout: Any, trainer: Any, mask: Any) -> dict[str, float]:
    if rollout is None and trainer is None and mask is None:
        return {}
    if rollout is None or trainer is None:
        raise InputError("rollout_logprobs and trainer_logprobs: expected both, or neither.")
    rollout = _numbers("rollout_logprobs", rollout)
    trainer = _numbers("trainer_logprobs", trainer)
    check_shape("trainer_logprobs", trainer, rollout.shape, "rollout_logprobs")
    if mask is not None:
        mask = checked_mask("logprob_mask", mask, rollout.shape)
        rollout, trainer = rollout[mask], trainer[mask]
    if not rollout.size:
        raise InputError("rollout_logprobs: expected at least one unmasked position, found none.")
    with np.errstate(invalid="ignore", over="ignore"):  # A run that diverged shows as inf or NaN.
        log_ratio = trainer - rollout
        return {
            "mean_logprob_gap": float(np.abs(log_ratio).mean()),
            "max_logprob_gap": float(np.abs(log_ratio).max()),
            "kl": float((np.expm1(log_ratio) - log_ratio).mean()),
        }


def _numbers(name: str, value: Any) -> np.ndarray:
    """``on_host``, as float64."""
    array = on_host(name, value)
    if not (array.dtype.kind in "iu" or jnp.issubdtype(array.dtype, jnp.floating)):
        raise InputError(f"{name}: expected real numbers, found {array.dtype}.")
    return array.astype(np.float64)
