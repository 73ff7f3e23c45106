"""The weights of Llama-shaped decoders, made on the devices, and steps that change some of them."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

Shapes = dict[str, tuple[int, ...]]
Weights = dict[str, jax.Array]


class Decoder(NamedTuple):
    """The sizes of a decoder. A ``vocabulary`` of 0 leaves out its embedding and its head."""

    layers: int
    width: int
    hidden: int
    key_width: int
    vocabulary: int

    def shapes(self, *, scanned: bool = False) -> Shapes:
        """The shape of each leaf. A scanned decoder stacks its layers along a first axis."""
        layer = {
            **dict.fromkeys(["query", "output"], (self.width, self.width)),
            **dict.fromkeys(["key", "value"], (self.width, self.key_width)),
            **dict.fromkeys(["gate", "up"], (self.width, self.hidden)),
            "down": (self.hidden, self.width),
            **dict.fromkeys(["attention_norm", "mlp_norm"], (self.width,)),
        }
        if scanned:
            shapes = {name: (self.layers, *shape) for name, shape in layer.items()}
        else:
            shapes = {f"{name}_{n}": x for n in range(self.layers) for name, x in layer.items()}
        if self.vocabulary:
            shapes |= dict.fromkeys(["embedding", "head"], (self.vocabulary, self.width))
        return {**shapes, "norm": (self.width,)}


DECODERS = {
    "8B": Decoder(layers=32, width=4096, hidden=14336, key_width=1024, vocabulary=128256),
    "70B": Decoder(layers=80, width=8192, hidden=28672, key_width=1024, vocabulary=128256),
}


def abstract_weights(shapes: Shapes, axis: int) -> dict[str, jax.ShapeDtypeStruct]:
    """bf16 leaves on all of this host's devices. Matrices are split along ``axis``."""
    mesh = Mesh(jax.local_devices(), ("x",))

    def leaf(shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
        spec = PartitionSpec(*[None] * axis, "x") if len(shape) > 1 else PartitionSpec()
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=NamedSharding(mesh, spec))

    return {name: leaf(shape) for name, shape in shapes.items()}


def random_weights(shapes: Shapes) -> Weights:
    """A trainer's weights, split by rows. They are spread evenly between -0.03 and 0.03."""
    return {
        name: _random_leaf(leaf.shape, leaf.sharding, np.uint32(seed))
        for seed, (name, leaf) in enumerate(abstract_weights(shapes, 0).items())
    }


def step(weights: Weights, density: float, seed: int) -> Weights:
    """Moves a share of the weights, at random places: four in five by one ulp. It donates them."""
    return {
        name: _step_leaf(leaf, leaf.sharding, np.uint32(density * 2**32), np.uint32(seed << 16 | n))
        for n, (name, leaf) in enumerate(weights.items())
    }


@functools.partial(jax.jit, static_argnums=(0, 1))
def _random_leaf(shape: tuple[int, ...], sharding: NamedSharding, seed: jax.Array) -> jax.Array:
    values = (_noise(shape, seed) / 2.0**32 - 0.5) * 0.06
    return lax.with_sharding_constraint(values.astype(jnp.bfloat16), sharding)


@functools.partial(jax.jit, static_argnums=1, donate_argnums=0)
def _step_leaf(
    leaf: jax.Array, sharding: NamedSharding, threshold: jax.Array, seed: jax.Array
) -> jax.Array:
    noise = _noise(leaf.shape, seed)
    ulps = jnp.where((noise >> 1) & 15 < 13, 1, 2 + ((noise >> 5) & 7))
    moves = jnp.where(noise < threshold, jnp.where(noise & 1, ulps, -ulps), 0).astype(np.uint16)
    words = lax.bitcast_convert_type(leaf, np.uint16)
    moves = jnp.where(words & 0x7FFF < 16, 0, moves)  # A step down from zero would give a NaN.
    moved = lax.bitcast_convert_type(words + moves, leaf.dtype)
    return lax.with_sharding_constraint(moved, sharding)


def _noise(shape: tuple[int, ...], seed: jax.Array) -> jax.Array:
    """A hash of each position. On CPU ``jax.random`` would take longer than what is measured."""
    x = seed
    for axis in range(len(shape)):
        x = x * np.uint32(0x9E3779B9) + lax.broadcasted_iota(np.uint32, shape, axis)
        for factor in (0x85EBCA6B, 0xC2B2AE35):
            x = (x ^ (x >> 15)) * np.uint32(factor)
    return x ^ (x >> 16)
