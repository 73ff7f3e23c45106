"""Weights, meshes and comparisons that many tests share."""

import contextlib
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxrefit.wire import container, fast, index

BF16 = np.dtype(jnp.bfloat16)


def mesh(shape, axis_type=AxisType.Explicit, reverse=False):
    devices = jax.devices()[:: -1 if reverse else 1][: math.prod(shape)]
    names = ("x", "y")[: len(shape)]
    return Mesh(np.reshape(devices, shape), names, axis_types=(axis_type,) * len(shape))


def sharding(shape, *spec, **options):
    return NamedSharding(mesh(shape, **options), PartitionSpec(*spec))


def noise(shape, dtype=BF16, seed=0):
    """Random bits, so that NaN payloads, infinities and subnormals all occur."""
    dtype = np.dtype(dtype)
    top = 2 if dtype == np.bool_ else 1 << min(jax.dtypes.itemsize_bits(dtype), 8)
    size = math.prod(shape) * dtype.itemsize
    return np.random.default_rng(seed).integers(0, top, size, np.uint8).view(dtype).reshape(shape)


def step(tree, density=0.01, seed=1):
    """A copy of NumPy weights in which about ``density`` of the elements have other bits."""
    rng = np.random.default_rng(seed)

    def change(old):
        new = np.array(old, order="C")
        elements = new.reshape(-1).view(np.uint8).reshape(-1, new.itemsize)
        rows = np.flatnonzero(rng.random(new.size) < density)
        width = 1 if new.dtype == np.bool_ else min(jax.dtypes.itemsize_bits(new.dtype), 8)
        flips = rng.integers(1, 1 << width, rows.size, np.uint8)
        elements[rows, rng.integers(0, new.itemsize, rows.size)] ^= flips
        return new

    return jax.tree.map(change, tree)


def trained(shape, scale=0.02, rate=1e-6, seed=0):
    """bf16 weights before and after their float32 masters move by about ``rate``."""
    masters, update = np.random.default_rng(seed).standard_normal((2, *shape), np.float32)
    return (scale * masters).astype(BF16), (scale * masters + rate * update).astype(BF16)


def always_ranked(monkeypatch):
    """Leaves that are small enough for a quick test would otherwise go as ``fast`` tiles."""
    monkeypatch.setattr(
        "jaxrefit.wire.compact.encoding._cost", lambda tiles: tiles[0].codec == "fast"
    )
    monkeypatch.setattr("jaxrefit.wire.compact.encoding._BITS_FOR_A_CLASS", -1000)


def fast_tile(region, positions, diffs):
    (tile,) = fast.encode(fast.Changes.of_one_tile(region, np.array(positions, np.int64), diffs))
    return tile


def tiles_in(data):
    """The tiles of what ``encode_delta`` returned."""
    file = container.read("delta", data, "The delta")
    return index.read_tiles(file, index.schema_from_json(file.index["leaves"]))


def with_tiles(data, tiles):
    """The same delta, with other tiles."""
    return index.write_tiles("delta", container.read("delta", data, "").index, tiles)


def history(length, density=0.01):
    """NumPy weights after each step of a made-up run."""
    states = [
        {"embed": noise((64, 32)), "layers": [{"w": noise((32, 32), seed=n)} for n in (1, 2)]}
    ]
    while len(states) < length:
        states.append(step(states[-1], density, seed=len(states)))
    return states


def on_device(tree, placement=None):
    """JAX arrays in buffers of their own."""
    return jax.tree.map(lambda x: jax.device_put(np.array(x), placement), tree)


def shared_with_numpy(array):
    """Two copies of ``array`` in one piece of memory: a NumPy one and a JAX one."""
    memory = np.zeros(array.nbytes + 64, np.uint8)  # Aligned, so that the CPU backend shares it.
    host = memory[-memory.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    host[...] = array
    return host, jax.device_put(host)


def abstract(tree, placement=None):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placement), tree)


def assert_same_bits(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for (path, a), b in zip(
        jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True
    ):
        assert (a.shape, a.dtype) == (b.shape, b.dtype), path
        pieces = [(a, ...)]
        if isinstance(a, jax.Array):  # Every replica, and no cached host copy to block a donation.
            pieces = [(jax.device_put(s.data, s.device), s.index) for s in a.addressable_shards]
        same = all(np.asarray(x).tobytes() == np.asarray(b)[at].tobytes() for x, at in pieces)
        assert same, f"{jax.tree_util.keystr(path)} has other bits"


def count_changed(old, new):
    def count(a, b):
        a, b = (np.frombuffer(x.tobytes(), np.uint8).reshape(-1, x.itemsize) for x in (a, b))
        return int((a != b).any(axis=1).sum())

    return sum(jax.tree.leaves(jax.tree.map(count, old, new)))


@contextlib.contextmanager
def compilations():
    """Collects one entry for each program that XLA compiles."""
    seen = []

    def listen(event, seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


class Tied(nnx.Module):
    """A model whose head is its embedding, with state that is not weights."""

    def __init__(self, seed=0):
        self.embed = nnx.Param(jnp.asarray(noise((64, 32), seed=seed)))
        self.head = self.embed
        self.layers = nnx.List([nnx.Linear(4, 4, rngs=nnx.Rngs(seed))])
        self.dropout = nnx.Dropout(0.1, rngs=nnx.Rngs(seed))
        self.cache = nnx.Cache(jnp.full(3, seed))
