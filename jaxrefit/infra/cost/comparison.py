"""Choosing the remat policy that fits a memory budget with the least recomputation."""

import dataclasses
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

from flax import nnx

from jaxrefit.core.errors import InputError
from jaxrefit.core.progress import progress
from jaxrefit.core.tables import Table, Tabular
from jaxrefit.infra.cost.tracing import TraceResult, trace
from jaxrefit.infra.remat.modules import remat_layers
from jaxrefit.infra.remat.policies import Policy, RematPolicy
from jaxrefit.infra.surgery import Pattern

Choice = RematPolicy | str | Policy

_POLICIES = (
    RematPolicy.NONE,
    RematPolicy.DOTS_SAVEABLE,
    RematPolicy.DOTS_WITH_NO_BATCH_DIMS_SAVEABLE,
    RematPolicy.ATTN_NOTSAVEABLE,
    RematPolicy.MLP_NOTSAVEABLE,
    RematPolicy.MLP_ATTN_NOTSAVEABLE,
    RematPolicy.NOTHING_SAVEABLE,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RematComparison(Tabular):
    """The result of ``compare_remat_policies``. It prints as a table.

    Attributes:
        results: The cost of the step under each policy, from the fewest flops to the most.
        memory_budget: The bytes that the step may take on each device, or None.
    """

    results: dict[Choice, TraceResult]
    memory_budget: float | None

    @property
    def best(self) -> Choice:
        """The policy with the fewest flops among those that fit. It is an error if none does."""
        if fitting := self._fitting():
            return fitting[0]
        policy, result = min(self.results.items(), key=lambda item: item[1].peak_memory)
        raise InputError(
            f"memory_budget: expected at least the {result.peak_memory:,} bytes that "
            f"{_name(policy)} needs, found {self.memory_budget:,.0f}. "
            "Use a smaller batch, donate the state, or shard over more devices."
        )

    def _fitting(self) -> list[Choice]:
        budget = self.memory_budget
        return [p for p, cost in self.results.items() if not budget or cost.peak_memory <= budget]

    def _table(self) -> Table:
        fitting = self._fitting()
        least = max(min(result.flops for result in self.results.values()), 1)
        rows = [
            (
                _name(policy),
                f"{result.flops:,}",
                f"{max(result.flops / least - 1, 0):+.1%}",
                f"{result.peak_memory:,}",
                "best" if [policy] == fitting[:1] else "yes" if policy in fitting else "no",
            )
            for policy, result in self.results.items()
        ]
        return Table(rows, ("policy", "flops", "extra", "peak memory", "fits"))


def compare_remat_policies(
    step: Callable[..., Any],
    model: nnx.Module,
    /,
    *args: Any,
    memory_budget: float | None = None,
    policies: Sequence[Choice | None] = _POLICIES,
    pattern: Pattern | None = None,
    prevent_cse: bool = True,
    verbose: bool = True,
) -> RematComparison:
    """The cost of ``step(model, *args)`` under each policy. It compiles each, and runs none.

    Args:
        step: A train step, or any function that takes a gradient through the model.
        model: The model before remat, concrete or abstract.
        args: The other arguments, as for ``trace``. Give keywords with ``functools.partial``.
        memory_budget: The bytes that the step may take on each device.
        policies: Names or JAX policies. By default, every named one that does not offload.
        pattern: As for ``remat_layers``.
        prevent_cse: As for ``remat_layers``.
        verbose: Show a progress bar.
    """
    is_number = isinstance(memory_budget, Real) and not isinstance(memory_budget, bool)
    if memory_budget is not None and not (is_number and memory_budget > 0):
        raise InputError(
            f"memory_budget: expected a positive number of bytes, found {memory_budget!r}."
        )
    if isinstance(policies, str) or not isinstance(policies, Sequence) or not policies:
        raise InputError(f"policies: expected a list of one or more, found {policies!r}.")
    models = {  # All first, so that a bad name is refused before anything is compiled.
        RematPolicy.NONE if policy is None else policy: remat_layers(
            model, pattern=pattern, policy=policy, prevent_cse=prevent_cse
        )
        for policy in policies
    }
    rows = []
    for policy in progress(list(models), "comparing remat policies", verbose=verbose):
        result = trace(step, models[policy], *args)
        rows.append(((result.flops, result.peak_memory), policy, result))
    results = {policy: result for _, policy, result in sorted(rows, key=lambda row: row[0])}
    return RematComparison(results=results, memory_budget=memory_budget)


def _name(policy: Choice) -> str:
    return str(getattr(policy, "__qualname__", policy))
