"""One process of a job that both trains and serves, on the accelerators' kernels."""

import os

import jax

import jaxrefit as jr
from benchmarks.pod import serve
from tests.support import abstract, assert_same_bits, noise, step


def rows_to_columns(url):
    """The first process's rows change most, so that it first takes the leaf for a whole one."""
    os.environ["JAXREFIT_KERNELS"] = "accelerator"
    mesh = jax.make_mesh((jax.device_count(),), ("x",))
    rows, columns = (jax.NamedSharding(mesh, x) for x in (jax.P("x"), jax.P(None, "x")))
    state = noise((96, 120))
    publisher, subscriber, held = jr.Publisher(url), jr.Subscriber(url), abstract(state, columns)
    for density in (0, 0.02, 0.9):
        state = step(state, 0.01)
        state[:48] = step(state[:48], density, seed=2)
        weights = jax.make_array_from_callback(state.shape, rows, state.copy().__getitem__)
        publisher.publish(weights, metadata={"step": 0})
        held = subscriber.pull(held, donate=True)
        assert_same_bits(held, state)
    return subscriber.version


if __name__ == "__main__":
    serve(rows_to_columns)
