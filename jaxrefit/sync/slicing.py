"""Cutting a jaxpr down to what some of its results depend on."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core


class Needs(NamedTuple):
    """The rising numbers of the inputs and of the equations that some results depend on."""

    inputs: tuple[int, ...]
    equations: tuple[int, ...]


class Slicer:
    """The dependencies within a jaxpr. Its constants count as inputs, after its arguments."""

    def __init__(self, jaxpr: core.Jaxpr) -> None:
        self._jaxpr = jaxpr
        self._inputs = [*jaxpr.invars, *jaxpr.constvars]
        self._input_numbers = {var: number for number, var in enumerate(self._inputs)}
        self._writers: dict[Any, list[int]] = defaultdict(list)
        self._side_effects = []  # Equations such as a check or a callback, which give no result.
        for number, equation in enumerate(jaxpr.eqns):
            for var in equation.outvars:
                self._writers[var].append(number)
            # An equation that takes a `jax.Ref` may write to it, and so counts as making it.
            refs = [x for x in equation.invars if isinstance(x.aval, jax.ref.AbstractRef)]
            for ref in refs:
                if ref not in self._input_numbers:
                    self._writers[ref].append(number)
            if equation.effects and not refs and not equation.outvars:
                self._side_effects.append(number)

    def needs(self, results: Collection[int]) -> Needs:
        """The side effects go with the first result, so that they happen once."""
        inputs = set()
        equations = set(self._side_effects if 0 in results else ())
        pending = [self._jaxpr.outvars[number] for number in results]
        pending += [var for number in equations for var in self._jaxpr.eqns[number].invars]
        while pending:
            var = pending.pop()
            if isinstance(var, core.Literal):
                continue
            if var in self._input_numbers:
                inputs.add(self._input_numbers[var])
                continue
            for number in self._writers[var]:
                if number not in equations:
                    equations.add(number)
                    pending.extend(self._jaxpr.eqns[number].invars)
        return Needs(tuple(sorted(inputs)), tuple(sorted(equations)))

    def slice(self, results: Collection[int]) -> core.Jaxpr:
        """A jaxpr from the inputs that some results need to those results."""
        inputs, equations = self.needs(results)
        return self._jaxpr.replace(
            constvars=[],
            invars=[self._inputs[number] for number in inputs],
            outvars=[self._jaxpr.outvars[number] for number in results],
            eqns=[self._jaxpr.eqns[number] for number in equations],
            debug_info=self._jaxpr.debug_info.with_unknown_names(),
        )


def captured_values(closed: core.ClosedJaxpr) -> Iterator[Any]:
    """All that a traced function closes over, also within the functions that it calls."""
    yield from closed.consts
    yield from _captured_by_equations(closed.jaxpr)


def _captured_by_equations(jaxpr: core.Jaxpr) -> Iterator[Any]:
    atoms = list(jaxpr.outvars)
    for equation in jaxpr.eqns:
        atoms += equation.invars
        for parameter in equation.params.values():
            for inner in parameter if isinstance(parameter, tuple) else [parameter]:
                if isinstance(inner, core.ClosedJaxpr):
                    yield from captured_values(inner)
                elif isinstance(inner, core.Jaxpr):
                    yield from _captured_by_equations(inner)
    yield from (atom.val for atom in atoms if isinstance(atom, core.Literal))


def structure_of(jaxpr: core.Jaxpr) -> Hashable:
    """Equal for two jaxprs that differ in nothing but the identity of their variables."""
    made = [var for eqn in jaxpr.eqns for var in eqn.outvars]
    numbers = {var: number for number, var in enumerate([*jaxpr.invars, *made])}

    def name(var: Any) -> Hashable:
        is_literal = isinstance(var, core.Literal)
        return var.aval, np.asarray(var.val).tobytes() if is_literal else numbers[var]

    steps = [
        (eqn.primitive, eqn.ctx, tuple(eqn.params.items()), *map(name, eqn.invars))
        for eqn in jaxpr.eqns
    ]
    return tuple(map(name, jaxpr.invars)), tuple(steps), tuple(map(name, jaxpr.outvars))
