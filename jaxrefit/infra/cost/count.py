"""Counting the work of a jaxpr, with its loops multiplied out."""

import collections
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

from jaxrefit.infra.cost.rules import bytes_of, flops_of

# A `jax.named_scope` that starts with this says which layer is running.
SCOPE_PREFIX = "jaxrefit_layer_"

# These run each jaxpr that they hold exactly once.
_CALLS = frozenset(("jit", "call", "closed_call", "eval_jaxpr", "remat2", "composite", "run_state"))


@dataclasses.dataclass
class Count:
    """Flops and bytes for each scope. Work outside any scope is under ``""``."""

    flops: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    bytes: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    uncounted: set[str] = dataclasses.field(default_factory=set)

    def add(self, other: "Count", times: int, scope: str) -> None:
        for mine, theirs in ((self.flops, other.flops), (self.bytes, other.bytes)):
            for key, amount in theirs.items():
                mine[key or scope] += amount * times
        self.uncounted |= other.uncounted


def count(jaxpr: Any) -> Count:
    """The work that the results of ``jaxpr`` depend on. XLA drops the rest, too."""
    live, _ = partial_eval.dce_jaxpr(_opened(jaxpr), [True] * len(jaxpr.out_avals))
    return _Counter().count(live)


class _Counter:
    def __init__(self) -> None:
        self._counts: dict[int, Count] = {}  # By id: JAX reuses the jaxpr of a jitted function.

    def count(self, jaxpr: Any) -> Count:
        jaxpr = _opened(jaxpr)
        if id(jaxpr) not in self._counts:
            self._counts[id(jaxpr)] = total = Count()
            for equation in jaxpr.eqns:
                self._add(equation, total)
        return self._counts[id(jaxpr)]

    def _add(self, equation: core.JaxprEqn, total: Count) -> None:
        scope = _scope(equation)
        if (flops := flops_of(equation)) is not None:
            total.flops[scope] += flops
            total.bytes[scope] += bytes_of(equation)
            return
        bodies = list(self._bodies(equation, total.uncounted))
        for body, times in bodies:
            total.add(self.count(body), times, scope)
        if not bodies:
            total.bytes[scope] += bytes_of(equation)

    def _bodies(self, equation: core.JaxprEqn, uncounted: set[str]) -> Iterator[tuple[Any, int]]:
        """The jaxprs that the equation runs, and how often. A guess is added to ``uncounted``."""
        name, params = equation.primitive.name, equation.params
        if name == "scan":
            yield params["jaxpr"], params["length"]
        elif name == "cond":
            branches = params["branches"]
            for branch in branches:
                uncounted |= self.count(branch).uncounted
            yield max(branches, key=lambda branch: self.count(branch).flops.total()), 1
        elif name == "while":
            if (trips := _trip_count(equation)) is None:
                uncounted.add(name)
            for key in ("cond_jaxpr", "body_jaxpr"):
                yield params[key], 1 if trips is None else trips
        elif name == "shard_map":  # Its body has the shapes of one shard.
            axes = params["newly_manual_axes"]
            yield params["jaxpr"], math.prod(params["mesh"].shape[axis] for axis in axes)
        elif name in ("custom_jvp_call", "custom_vjp_call"):
            yield params["call_jaxpr"], 1
        elif name == "custom_vmap_call":
            yield params["call"], 1
        elif name == "pallas_call" and all(isinstance(n, int) for n in params["grid_mapping"].grid):
            yield params["jaxpr"], math.prod(params["grid_mapping"].grid)
        else:
            if name not in _CALLS:
                uncounted.add(name)
            yield from ((body, 1) for body in core.jaxprs_in_params(params))


def _opened(jaxpr: Any) -> core.Jaxpr:
    return jaxpr if isinstance(jaxpr, core.Jaxpr) else jaxpr.jaxpr


def _scope(equation: core.JaxprEqn) -> str:
    names = (entry.name for entry in reversed(equation.source_info.name_stack.stack))
    return next((name for name in names if name.startswith(SCOPE_PREFIX)), "")


def _trip_count(loop: core.JaxprEqn) -> int | None:
    """The passes of a loop of the form ``i = a; while i < b: i += c``, with constant a, b and c."""
    test, body = _opened(loop.params["cond_jaxpr"]), _opened(loop.params["body_jaxpr"])
    test_consts, body_consts = loop.params["cond_nconsts"], loop.params["body_nconsts"]
    comparison = _producer(test, test.outvars[0])
    if comparison is None or comparison.primitive.name not in ("lt", "le"):
        return None
    counter, limit = comparison.invars
    slots = [n for n, carried in enumerate(test.invars[test_consts:]) if carried is counter]
    if not slots:
        return None
    (slot,) = slots
    advance = _producer(body, body.outvars[slot])
    if advance is None or advance.primitive.name != "add":
        return None
    previous, increment = advance.invars
    first = loop.invars[test_consts + body_consts + slot]
    start, stop, step = map(_integer, (first, limit, increment))
    if previous is not body.invars[body_consts + slot] or start is None or stop is None or not step:
        return None
    return len(range(start, stop + (comparison.primitive.name == "le"), step)) if step > 0 else None


def _producer(jaxpr: core.Jaxpr, value: Any) -> core.JaxprEqn | None:
    return next((e for e in jaxpr.eqns if any(result is value for result in e.outvars)), None)


def _integer(atom: Any) -> int | None:
    value = np.asarray(atom.val if isinstance(atom, core.Literal) else None)
    return int(value) if value.dtype.kind in "iu" and not value.shape else None
