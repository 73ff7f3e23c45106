"""Cheaper compilation, which is most of what a test of a tiny model costs.

These change how machine code is made, and not XLA's rewrites of the program. Tests of rounding
and of exact bits should do without.
"""

import contextlib
import functools
from unittest import mock

import jax
import pytest
from flax import nnx

from jaxrefit.infra import placement

_OPTIONS = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):
    _OPTIONS["xla_cpu_use_fusion_emitters"] = False

# ``jax.jit``, in a quarter of the time. It cannot stand inside another jit.
quick_jit = functools.partial(jax.jit, compiler_options=_OPTIONS)


def quickly(function, model, *args):
    """``nnx.jit(function)(model, *args)``, by ``quick_jit``. Writes are lost."""
    graph, state = nnx.split(model)

    @quick_jit
    def program(state, *args):
        return function(nnx.merge(graph, state, copy=True), *args)

    return program(state, *args)


class _Quick:
    """One of the surgeries' own jitted functions, with the same shardings."""

    def __init__(self, jitted):
        self.jitted, self.eval_shape = jitted, jitted.eval_shape

    def __call__(self, *arrays):
        if not arrays or not placement.has_values(arrays):
            return self.jitted(*arrays)
        return self.jitted.lower(*arrays).compile(_OPTIONS)(*arrays)


@contextlib.contextmanager
def cheaply():
    """For the programs that a test does not jit itself. It is also a decorator."""
    program, before = placement._program, jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    try:
        with mock.patch.object(placement, "_program", lambda *key: _Quick(program(*key))):
            yield
    finally:
        jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture(scope="module", autouse=True)
def cheap_module():
    """``cheaply``, for all of a module that imports this."""
    with cheaply():
        yield
