"""Flops, bytes and memory from abstract shapes: of a function, a layer or a remat policy."""

import collections
import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import stages

from jaxrefit.arrays.jax_compat import lowering_platforms
from jaxrefit.arrays.weights import flatten
from jaxrefit.core.errors import InputError, check_count, check_flag
from jaxrefit.core.paths import Path, format_path
from jaxrefit.core.progress import progress
from jaxrefit.core.reports import Table, Tabular
from jaxrefit.infra.flops import SCOPE_PREFIX, Count, count
from jaxrefit.infra.mirror import combine, partition
from jaxrefit.infra.placement import nbytes
from jaxrefit.infra.remat import Policy, RematPolicy, remat_layers
from jaxrefit.infra.surgery import (
    Mixin,
    Pattern,
    Site,
    change_class,
    instance_methods,
    operate,
    plain_class,
    select,
    sites,
    with_mixin,
)

ARRAYS = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)

# Left alone, the CPU backend undoes remat: it starts each recomputation early, for concurrency, and
# in jax 0.10 it drops the barriers that stop a recomputation from merging with the first pass.
_CPU_OPTIONS: dict[str, str | bool] = {
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_disable_hlo_passes": "cse_barrier_expander",
}


class TraceResult(Tabular):
    """The cost of a program. It prints as a table.

    ``flops`` and ``bytes_accessed`` need no compilation. The first use of ``peak_memory`` or
    ``cost_analysis`` compiles the program, and nothing runs it.

    Args:
        executable: ``jax.jit(f).trace(...)``. What ``lower`` or ``compile`` returned works too, but
            has no jaxpr: its flops and bytes are XLA's, for one device and one pass of each loop.
    """

    def __init__(self, executable: stages.Traced | stages.Lowered | stages.Compiled) -> None:
        if not isinstance(executable, stages.Traced | stages.Lowered | stages.Compiled):
            raise InputError(
                "executable: expected what a jitted function's trace, lower or compile returns, "
                f"found {type(executable).__name__}. For a function, use trace(fn, *args)."
            )
        self._stage = executable

    @property
    def flops(self) -> int:
        """The arithmetic of the whole program, over all devices and all passes of its loops."""
        return self._count.flops.total() if self._count else int(self.cost_analysis["flops"])

    @property
    def bytes_accessed(self) -> int:
        """What all the operations read and write, counted as ``flops`` is. Fusion lowers it."""
        if self._count:
            return self._count.bytes.total()
        return int(self.cost_analysis["bytes accessed"])

    @property
    def uncounted(self) -> tuple[str, ...]:
        """The primitives whose flops are missing. ``"while"`` is a loop of unknown length."""
        return tuple(sorted(self._count.uncounted)) if self._count else ()

    @property
    def peak_memory(self) -> int:
        """The bytes that XLA sets aside on each device, for arguments, results and temporaries."""
        plan = self._compiled.memory_analysis()
        if plan is None:
            raise InputError("peak_memory: expected a backend that reports its memory plan.")
        held = plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
        return held + plan.temp_size_in_bytes

    @functools.cached_property
    def cost_analysis(self) -> dict[str, float]:
        """XLA's own figures: for one device, after fusion, with one pass of each loop."""
        zeros = dict.fromkeys(("flops", "transcendentals", "bytes accessed"), 0.0)
        return zeros | (self._compiled.cost_analysis() or {})

    @functools.cached_property
    def _count(self) -> Count | None:
        return count(self._stage.lojax.jaxpr) if isinstance(self._stage, stages.Traced) else None

    @functools.cached_property
    def _compiled(self) -> stages.Compiled:
        stage = self._stage
        if isinstance(stage, stages.Compiled):
            return stage
        lowered = stage.lower() if isinstance(stage, stages.Traced) else stage
        return lowered.compile(dict(_CPU_OPTIONS) if "cpu" in lowering_platforms(lowered) else None)

    def __repr__(self) -> str:
        return f"TraceResult(flops={self.flops}, bytes_accessed={self.bytes_accessed})"

    def _table(self) -> Table:
        rows = [
            ("flops", f"{self.flops:,}"),
            ("bytes accessed", f"{self.bytes_accessed:,}"),
            ("peak memory", f"{self.peak_memory:,}"),
        ]
        if self.uncounted:
            rows.append(("uncounted", ", ".join(self.uncounted)))
        return Table(rows)


def trace(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> TraceResult:
    """The cost of ``fn(*args, **kwargs)``. Nothing runs, and no argument changes.

    ``fn`` is a function, a module or a module's method. Arrays and ``jax.ShapeDtypeStruct`` leaves
    are traced, in modules too, and all else stays a Python value. What ``fn`` writes to variables
    counts as a result. If ``fn`` is jitted, what it donates is taken into account.

    >>> x = jax.ShapeDtypeStruct((1000, 1000), "bfloat16")
    >>> trace(lambda a, b: a @ b, x, x).flops
    2000000000
    """
    return TraceResult(traced(*unbind(fn, args, kwargs)))


def unbind(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """The same call, with what a partial or a method holds as arguments, where it can be traced."""
    if type(fn) is functools.partial:
        return unbind(fn.func, (*fn.args, *args), fn.keywords | kwargs)
    if inspect.ismethod(fn):
        return fn.__func__, (fn.__self__, *args), kwargs
    if not callable(fn):
        raise InputError(
            f"expected a function, a module with a __call__ or a method, found {type(fn).__name__}."
        )
    return fn, args, kwargs


def traced(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> stages.Traced:
    outline, arrays = partition((fn, args, kwargs), ARRAYS)

    def program(*arrays: Any) -> list[Any]:
        mirror = combine(arrays)
        fn, args, kwargs = mirror.copy(outline)
        result = fn(*args, **kwargs)
        written = [change.written for change in mirror.changes()]
        return partition((result, written), jax.core.Tracer, mirror.originals())[1]

    stage = jax.jit(program).trace(*arrays)
    if donated := _donated(stage.jaxpr.jaxpr):
        return jax.jit(program, donate_argnums=donated).trace(*arrays)
    return stage


def _donated(jaxpr: Any) -> list[int]:
    """The arguments that a jitted function donates, which JAX ignores inside another jit."""
    given = {
        id(operand)
        for equation in jaxpr.eqns
        for operand, donated in zip(
            equation.invars, equation.params.get("donated_invars", ()), strict=False
        )
        if donated
    }
    return [n for n, argument in enumerate(jaxpr.invars) if id(argument) in given]


_SCOPE = "_jaxrefit_scope"


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerCost:
    """A layer's share of a call, with that of the layers inside it.

    Attributes:
        flops: As in ``TraceResult``.
        bytes_accessed: As in ``TraceResult``.
        weight_bytes: The size of its weights. A tied one counts once, under its first path.
    """

    flops: int
    bytes_accessed: int
    weight_bytes: int


class LayerCosts(Tabular, Mapping[str, LayerCost]):
    """The result of ``layer_costs``: a ``LayerCost`` for each dotted path. It prints as a table.

    Attributes:
        total: The cost of the whole call.
        uncounted: As in ``TraceResult``.
    """

    def __init__(
        self, layers: Mapping[Path, LayerCost], total: LayerCost, uncounted: tuple[str, ...]
    ) -> None:
        self.total = total
        self.uncounted = uncounted
        self._layers = dict(layers)
        self._by_name = {format_path(path): cost for path, cost in layers.items()}

    def select(self, pattern: Pattern | None = None, *, depth: int | None = None) -> "LayerCosts":
        """The rows whose path matches ``pattern``, and has at most ``depth`` keys."""
        rows = [Site([path], cost) for path, cost in self._layers.items()]
        if depth is not None:
            check_count("depth", depth, 1)
            rows = [row for row in rows if len(row.paths[0]) <= depth]
        if pattern is not None:
            rows = select(rows, pattern, "pattern")
        return LayerCosts({row.paths[0]: row.module for row in rows}, self.total, self.uncounted)

    def __getitem__(self, path: str) -> LayerCost:
        return self._by_name[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def __repr__(self) -> str:
        return str(self)

    def _table(self) -> Table:
        rows = [
            (
                name,
                f"{cost.flops:,}",
                f"{cost.flops / max(self.total.flops, 1):.1%}",
                f"{cost.bytes_accessed:,}",
                f"{cost.weight_bytes:,}",
            )
            for name, cost in [*self.items(), ("total", self.total)]
        ]
        if self.uncounted:
            rows.append(("uncounted", ", ".join(self.uncounted), "", "", ""))
        return Table(rows, ("layer", "flops", "share", "bytes accessed", "weight bytes"))


def layer_costs(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> LayerCosts:
    """What each layer adds to ``trace(fn, *args, **kwargs)``. Nothing is compiled.

    ``fn`` is a model, one of its methods, or a function whose first argument is the model, such as
    a train step. A layer's backward pass then counts as its own.

    >>> model = nnx.eval_shape(lambda: nnx.MultiHeadAttention(2, 64, rngs=nnx.Rngs(0)))
    >>> costs = layer_costs(model, jax.ShapeDtypeStruct((1, 10, 64), "float32"), decode=False)
    >>> costs["query"].flops == 10 * (2 * 64 * 64 + 64)
    True
    """
    fn, args, kwargs = unbind(fn, args, kwargs)
    if isinstance(fn, nnx.Module):
        fn, args = lambda model, /, *args, **kwargs: model(*args, **kwargs), (fn, *args)
    if not args or not isinstance(args[0], nnx.Module):
        raise InputError(
            "layer_costs: expected an nnx.Module, a method of one, or a function and then the "
            "module that it takes first. For any other function, use trace."
        )
    with operate(args[0]) as model:
        layers = sorted(sites(model), key=lambda site: _in_natural_order(site.paths[0]))
        paths = {f"{SCOPE_PREFIX}{n}": site.paths[0] for n, site in enumerate(layers)}
        for scope, site in zip(paths, layers, strict=True):
            _run_in_scope(site.module, scope)
    work = count(traced(fn, (model, *args[1:]), kwargs).lojax.jaxpr)

    totals: dict[str, collections.Counter[Path]] = collections.defaultdict(collections.Counter)

    def charge(field: str, path: Path, amount: int) -> None:
        totals[field].update({path[:n]: amount for n in range(len(path) + 1)})

    for field, amounts in (("flops", work.flops), ("bytes_accessed", work.bytes)):
        for scope, amount in amounts.items():
            charge(field, paths.get(scope, ()), amount)
    weights = flatten(model)
    for leaf, (path, *_) in zip(weights.leaves, weights.paths, strict=True):
        charge("weight_bytes", path, nbytes(leaf) if isinstance(leaf, ARRAYS) else 0)

    fields = [field.name for field in dataclasses.fields(LayerCost)]
    costs = {path: LayerCost(**{f: totals[f][path] for f in fields}) for path in paths.values()}
    total = costs.pop(())
    return LayerCosts(costs, total, tuple(sorted(work.uncounted)))


def _in_natural_order(path: Path) -> list[tuple[int, str]]:
    return [(int(key), "") if key.isdecimal() else (-1, key) for key in path]


def _run_in_scope(layer: nnx.Module, scope: str) -> None:
    if isinstance(layer, nnx.List | nnx.Dict) and not callable(layer):
        return  # Its attributes are its items.
    setattr(layer, _SCOPE, scope)
    cls = type(layer)
    change_class(layer, with_mixin(cls, _scoping_mixin(plain_class(cls))))


@functools.cache
def _scoping_mixin(base: type) -> type[Mixin]:
    class Scoped(Mixin):
        _mixin_prefix = ""
        _mixin_depth = -1

    def scoped(name: str) -> Callable[..., Any]:
        @functools.wraps(getattr(base, name), updated=())
        def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            scope = vars(self).get(_SCOPE)
            with jax.named_scope(scope) if scope else contextlib.nullcontext():
                return getattr(super(Scoped, self), name)(*args, **kwargs)

        return method

    for name in instance_methods(base):  # A tied head runs `Embed.attend`, and not the call.
        setattr(Scoped, name, scoped(name))
    return Scoped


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
        verbose: Shows a progress bar.
    """
    verbose = check_flag("verbose", verbose)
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
