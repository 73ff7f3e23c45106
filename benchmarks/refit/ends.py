"""The two ends of a refit, on the same devices: a trainer by rows, and a server by columns."""

from collections import defaultdict
from collections.abc import Callable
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


def reader(old: Weights, new: Weights) -> Callable[[], int]:
    """A jitted call that reads each word of both trees once, as any diff must."""
    by_device = defaultdict(list)
    for name in sorted(old, key=lambda name: old[name].shape):
        for shards in zip(old[name].addressable_shards, new[name].addressable_shards, strict=True):
            by_device[shards[0].device].append([shard.data for shard in shards])
    runs = [x[n : n + 32] for x in by_device.values() for n in range(0, len(x), 32)]

    def read() -> int:
        jax.block_until_ready([_fold(run) for run in runs])
        return 0

    return read


@jax.jit
def _fold(pairs: list[list[jax.Array]]) -> list[jax.Array]:
    """On CPU a reduction along a leaf's own axes takes four times as long as this one."""
    word = np.dtype(f"u{pairs[0][0].dtype.itemsize}")

    def fold(before: jax.Array, after: jax.Array) -> jax.Array:
        flips = lax.bitcast_convert_type(before, word) ^ lax.bitcast_convert_type(after, word)
        blocks = jnp.pad(flips.reshape(-1), (0, -flips.size % 1024)).reshape(-1, 32, 32)
        return lax.reduce(blocks, word.type(0), lax.bitwise_or, [1])

    return [fold(*pair) for pair in pairs]
