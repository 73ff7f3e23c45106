"""A refit within one process: whole leaves go from one mesh to another, with no store."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from jax.typing import DTypeLike

from jaxrefit.arrays.sharding import Array, ShardedSpec
from jaxrefit.arrays.transfers import own_settings
from jaxrefit.arrays.tree import Tree
from jaxrefit.arrays.weights import flatten
from jaxrefit.core.errors import InputError, check_flag
from jaxrefit.core.threads import deferring_interrupts
from jaxrefit.infra.lora.scales import ScaleCheck, holds_adapters, lora_scales
from jaxrefit.sync.arguments import Arguments
from jaxrefit.sync.narrowing import Narrowing
from jaxrefit.sync.runner import Part, Runner, Value, within_budget
from jaxrefit.sync.target import Target

Weights = TypeVar("Weights")

# For each export function, its latest traces. As with jax.jit, they last as long as it does.
_traces: weakref.WeakKeyDictionary[Any, list[tuple[Any, Runner, list[Part]]]] = (
    weakref.WeakKeyDictionary()
)
_TRACES_KEPT = 4

_scale_check = ScaleCheck()


def copy_weights(
    source: Any,
    served: Weights,
    *,
    export: Callable[[Any], Any] | None = None,
    dtype: DTypeLike | Mapping[str, DTypeLike | None] | None = None,
    donate: bool = False,
) -> Weights:
    """Gives ``served`` the bits of ``source``, when one process holds both.

    The result is what a ``Publisher`` with this ``export`` and ``dtype`` and then a ``Subscriber``
    would give, but whole leaves move from device to device, with no store and no baseline.

    Args:
        source: The trainer's weights: a pytree, an ``nnx.State`` or an ``nnx.Module``. They may be
            donated or mutated as soon as this returns.
        served: The server's weights, on any mesh. Leaves may be ``jax.ShapeDtypeStruct``.
        export: A jittable function from the trainer's weights to the served ones. Pass the same
            function each time, since each new one is traced and compiled again.
        dtype: Narrows wider floating leaves to this, after ``export``, as in a ``Publisher``.
        donate: Whether to free the arrays of ``served`` as their successors are made. The call
            then needs room for only one batch, a sixteenth of the weights or one leaf.

    Returns:
        The same kind of weights as ``served``, each leaf with its own sharding and memory layout.
        A module is updated in place.

    Raises:
        RefitError: ``served`` is as it was, unless the error is a ``PartialWriteError``.
        KeyboardInterrupt: Ctrl-C waits for a copy that has begun. With ``donate``, the
            interrupt then has the result as ``.weights``.

    >>> import jax.numpy as jnp
    >>> trainer, server = {"w": jnp.arange(3.0)}, {"w": jnp.zeros(3, jnp.bfloat16)}
    >>> copy_weights(trainer, server, dtype="bfloat16", donate=True)
    {'w': Array([0, 1, 2], dtype=bfloat16)}
    """
    donate, narrowing = check_flag("donate", donate), Narrowing(dtype)
    if export is not None and not callable(export):
        raise InputError(f"export: expected a function of the weights, found {export!r:.80}.")
    target = Target(served)
    if not target.tree.paths:
        raise InputError("served: expected at least one array, found none.")
    if holds_adapters(target.tree.schema):  # Only then, since it walks both models.
        _scale_check.compare(lora_scales(source), served, target.tree.schema)
    budget = target.tree.scratch_bytes
    if export is None:
        tree = Tree.of(flatten(source), may_span=True)
        specs = narrowing(tree.paths, tree.specs)
        schema = Tree(tree.paths, specs, ()).schema
        sources = tree.leaves
        batches = _cast(tree.leaves, specs, budget)
    else:
        arguments = Arguments.of(source)
        runner, parts = _trace(export, arguments, dtype, budget)
        schema = runner.schema
        sources = [*arguments.leaves, *runner.captured]
        batches = runner.run_in_batches(parts, arguments.leaves, budget)
    numbers = schema.match(target.tree.schema, "the source" if export is None else "the export")
    result = None
    try:
        with deferring_interrupts(), own_settings():
            result = target.write(numbers, batches, donate=donate, sources=sources)
    except KeyboardInterrupt as interrupt:
        if donate and result is not None:
            interrupt.weights = result  # type: ignore[attr-defined]
            interrupt.add_note("The weights were donated. Its .weights replace them.")
        raise
    return result


def _cast(
    leaves: Sequence[Array], specs: Sequence[ShardedSpec], budget: int
) -> Iterator[list[Value]]:
    for run in within_budget({n: spec.nbytes for n, spec in enumerate(specs)}, budget):
        values = []
        for n in run:
            if not specs[n].nbytes:  # JAX cannot cast an empty array on every mesh.
                values.append(Value(n, np.empty(specs[n].shape, specs[n].dtype), True))
            elif leaves[n].dtype == specs[n].dtype:
                values.append(Value(n, leaves[n], False))
            else:
                values.append(Value(n, leaves[n].astype(specs[n].dtype), True))
        yield values


def _trace(
    export: Callable[[Any], Any], arguments: Arguments, dtype: Any, budget: int
) -> tuple[Runner, list[Part]]:
    key = arguments.key, repr(dtype), budget
    try:
        known = _traces.setdefault(export, [])
    except TypeError:  # Some callables have no hash, or take no weak reference.
        known = []
    for other, runner, parts in known:
        if other == key:
            return runner, parts
    runner = Runner(
        lambda tracers: export(arguments.rebuild(tracers)),
        arguments.leaves,
        Narrowing(dtype),
        "export",
    )
    known[:] = [(key, runner, runner.parts(budget)), *known[: _TRACES_KEPT - 1]]
    return known[0][1:]
