"""The two ends of a refit, on the same devices: a trainer by rows, and a server by columns."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxrefit as jr
from benchmarks.refit.peers import Snapshot, words

Weights = dict[str, jax.Array]


class Devices:
    def __init__(self, count: int) -> None:
        self._mesh = jax.make_mesh((count,), ("x",), devices=jax.devices()[:count])

    def trainer(self, weights: Snapshot, dtype: Any = None) -> Weights:
        placed = {
            name: jax.device_put(np.array(x, dtype), self._sharding(x, 0))
            for name, x in weights.items()
        }
        return jax.block_until_ready(placed)

    def server(self, weights: Snapshot) -> dict[str, jax.ShapeDtypeStruct]:
        return {
            name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self._sharding(x, x.ndim - 1))
            for name, x in weights.items()
        }

    def _sharding(self, tensor: np.ndarray, axis: int) -> jax.NamedSharding:
        fits = tensor.ndim > 1 and tensor.shape[axis] % self._mesh.size == 0
        return jax.NamedSharding(self._mesh, jax.P(*[None] * axis, "x") if fits else jax.P())


class Refit:
    """Each call returns the bytes of the last version, when its work is done."""

    def __init__(self, url: Any, codec: str, server: Any, options: Any = None) -> None:
        self._publisher = jr.Publisher(
            url, dtype="bfloat16", codec=codec, anchor_every=None, storage_options=options
        )
        self._subscriber = jr.Subscriber(url, verify_every=None, storage_options=options)
        self.server = server

    def publish(self, weights: Weights) -> int:
        self.report = self._publisher.publish(weights)
        return self.report.wire_bytes

    def pull(self, version: int | None = None) -> int:
        pulled = self._subscriber.pull(self.server, version=version, donate=True)
        self.server = jax.block_until_ready(pulled)
        return self.report.wire_bytes

    def check(self, expected: Snapshot) -> None:
        for name, x in expected.items():
            # Through a copy: a host view that JAX has cached would stop the next donation.
            if not np.array_equal(words(np.asarray(jnp.copy(self.server[name]))), words(x)):
                raise SystemExit(f"The server's {name} differs from the trainer's.")


def dense_put(weights: Weights, server: Any) -> int:
    """A copy from the trainer's devices to the server's, with no store between them."""
    served = {name: x.astype(server[name].dtype) for name, x in weights.items()}
    shardings = {name: x.sharding for name, x in server.items()}
    copies = jax.block_until_ready(jax.device_put(served, shardings, may_alias=False))
    return sum(x.nbytes for x in copies.values())


def read_both(old: Weights, new: Weights) -> int:
    """The floor under any diff: it reads each word of both trees once, and keeps nothing."""
    names = sorted(old, key=lambda name: old[name].shape)
    runs = [names[n : n + 32] for n in range(0, len(names), 32)]
    jax.block_until_ready([_fold([old[k] for k in run], [new[k] for k in run]) for run in runs])
    return 0


@jax.jit
def _fold(old: list[jax.Array], new: list[jax.Array]) -> list[jax.Array]:
    cast = functools.partial(lax.bitcast_convert_type, new_dtype=f"u{old[0].dtype.itemsize}")
    return [(cast(x) ^ cast(y)).max(axis=-1) for x, y in zip(old, new, strict=True)]
