"""Where the decoder's weights and batches lie on a mesh.

The axis named "model" splits attention heads, MLP features or whole experts, and the vocabulary.
Every other axis splits the batch, and the hidden dimension of the weights (FSDP).
A dimension that its axes do not divide stays whole, so any model fits any mesh.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from .architecture import DecoderConfig
from .decoder import Decoder

_DIMENSIONS = {
    "embed": ("vocab", "embed"),
    "head": ("hidden", "vocab"),
    "q_proj": ("hidden", "heads"),
    "k_proj": ("hidden", "heads"),
    "v_proj": ("hidden", "heads"),
    "o_proj": ("heads", "hidden"),
    "gate_proj": ("hidden", "mlp"),
    "up_proj": ("hidden", "mlp"),
    "down_proj": ("mlp", "hidden"),
    "attn_norm": (),
    "mlp_norm": (),
    "norm": (),
}
_EXPERT_DIMENSIONS = {
    "router": (),
    "gate_up_proj": ("experts", "whole", "hidden"),
    "down_proj": ("experts", "whole", "hidden"),
}


def abstract_decoder(config: DecoderConfig, mesh: Mesh, dtype: DTypeLike = jnp.float32) -> Decoder:
    """Returns a decoder whose leaves are shapes with shardings. Nothing is allocated."""
    model_axes = tuple(name for name in mesh.axis_names if name == "model")
    axes = {
        "hidden": _if_even(config.hidden_size, _data_axes(mesh), mesh),
        # Counted in key-value heads, so that each stays on one device with its query heads.
        "heads": _if_even(config.num_key_value_heads, model_axes, mesh),
        "mlp": _if_even(config.intermediate_size, model_axes, mesh),
        "experts": _if_even(config.num_local_experts, model_axes, mesh),
        "vocab": _if_even(config.vocab_size, model_axes, mesh),
        "whole": None,
    }
    # XLA cannot partition the lookup's gradient when the table is split both ways.
    axes["embed"] = None if axes["vocab"] else axes["hidden"]
    dimensions = _DIMENSIONS | (_EXPERT_DIMENSIONS if config.num_local_experts else {})
    model = nnx.eval_shape(lambda: Decoder(config, dtype=dtype, rngs=nnx.Rngs(0)))
    for path, variable in nnx.to_flat_state(nnx.state(model)):
        spec = PartitionSpec(*(axes[dimension] for dimension in dimensions[str(path[-2])]))
        sharding = NamedSharding(mesh, spec)
        variable.set_value(jax.ShapeDtypeStruct(variable.shape, dtype, sharding=sharding))
    return model


def random_decoder(
    config: DecoderConfig, mesh: Mesh, dtype: DTypeLike = jnp.float32, *, seed: int = 0
) -> Decoder:
    """Returns a freshly initialized decoder, created shard by shard on `mesh`."""
    model = abstract_decoder(config, mesh, dtype)
    shardings = jax.tree.map(lambda leaf: leaf.sharding, nnx.state(model))
    initialize = jax.jit(_initial_state, static_argnums=(0, 1), out_shardings=shardings)
    nnx.update(model, initialize(config, dtype, jax.random.key(seed)))
    return model


def _initial_state(config: DecoderConfig, dtype: DTypeLike, key: jax.Array) -> nnx.State:
    return nnx.state(Decoder(config, dtype=dtype, rngs=nnx.Rngs(key)))


def shard_batch(batch: Any, mesh: Mesh) -> Any:
    """Puts a pytree of arrays on `mesh`, split along their first dimension."""

    def put(x: Any) -> jax.Array:
        spec = PartitionSpec(_if_even(len(x), _data_axes(mesh), mesh))
        return jax.device_put(x, NamedSharding(mesh, spec))

    return jax.tree.map(put, batch)


def _data_axes(mesh: Mesh) -> tuple[str, ...]:
    return tuple(name for name in mesh.axis_names if name != "model")


def _if_even(size: int, axes: tuple[str, ...], mesh: Mesh) -> tuple[str, ...] | None:
    ways = math.prod(mesh.shape[name] for name in axes)
    return axes if ways > 1 and size % ways == 0 else None
