"""What a function costs, from the shapes of its arguments alone."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import stages

from jaxrefit.core.errors import InputError
from jaxrefit.core.tables import Table, Tabular
from jaxrefit.infra.cost.count import Count, count
from jaxrefit.infra.remat.mirror import carve, filler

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
        # Not always the default backend: a host without accelerators can compile for them.
        platforms = getattr(lowered._lowering, "_platforms", None) or [jax.default_backend()]
        return lowered.compile(dict(_CPU_OPTIONS) if "cpu" in platforms else None)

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
    outline, arrays = carve((fn, args, kwargs), ARRAYS)

    def program(*arrays: Any) -> list[Any]:
        mirror = filler(arrays)
        fn, args, kwargs = mirror.copy(outline)
        result = fn(*args, **kwargs)
        written = [change.written for change in mirror.changes()]
        return carve((result, written), jax.core.Tracer, mirror.originals())[1]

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
