"""The adapter that a layer holds as ``lora``."""

import math
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import lax

from jaxrefit.infra.compressed import Weight, placement_of
from jaxrefit.infra.kinds import Layer
from jaxrefit.infra.lora import algebra
from jaxrefit.infra.lora.seeds import Seed
from jaxrefit.infra.lora.settings import Settings
from jaxrefit.infra.placement import Placement, compute, is_abstract, put, sharding_of


class Adapter(nnx.Module):
    """The factors ``lora_a`` and ``lora_b``, and for DoRA ``magnitude_offset``.

    DoRA's magnitude is kept as its distance from the norm of the base weight. So a fresh adapter
    is exactly a no-op, stays one if the base is then quantized, and survives a cast to bfloat16.
    """

    def __init__(self, layer: Layer, settings: Settings, dtype: np.dtype, seed: Seed) -> None:
        self.settings, self.roles = settings, layer.roles
        places = _places(layer, settings)
        values = _initial(layer, places, dtype, seed)
        self.lora_a, self.lora_b, *offset = (
            place.variable(nnx.LoRAParam, value)
            for place, value in zip(places, values, strict=True)
        )
        if settings.dora:
            self.magnitude_offset = offset[0]
        if settings.dropout and layer.is_flax and not layer.is_embedding:
            keys = jax.random.split(seed.named(layer.name).named("dropout").key(), layer.stack)
            self.dropout = nnx.Dropout(settings.dropout)
            self.dropout.rngs = nnx.RngStream(keys, tag="dropout")

    @property
    def factors(self) -> algebra.Factors:
        offset = self.magnitude_offset.get_value() if self.settings.dora else None
        return algebra.Factors(self.lora_a.get_value(), self.lora_b.get_value(), offset)

    def folded(self, weight: Weight, *, frozen: bool = False) -> jax.Array:
        value = weight.get_value()
        return compute(
            algebra.folded,
            [
                lax.stop_gradient(value) if frozen and not is_abstract(value) else value,
                self.factors,
            ],
            placement_of(weight).sharding,
            roles=self.roles,
            scale=self.settings.scale,
        )

    def add_to_product(
        self, y: jax.Array, x: jax.Array, weight: jax.Array, equation: str, precision: Any
    ) -> jax.Array:
        dropped = self.dropout(x) if hasattr(self, "dropout") else x
        return compute(
            algebra.adapted_product,
            [y, dropped, weight if self.settings.dora else None, self.factors],
            sharding_of(y),
            equation=equation,
            roles=self.roles,
            scale=self.settings.scale,
            precision=precision,
            dropped=dropped is not x,
        )

    def add_to_lookup(self, y: jax.Array, tokens: jax.Array, table: jax.Array) -> jax.Array:
        arrays = [y, tokens, table if self.settings.dora else None, self.factors]
        return compute(algebra.adapted_lookup, arrays, sharding_of(y), scale=self.settings.scale)


def _places(layer: Layer, settings: Settings) -> list[Placement]:
    """Each axis of a factor is sharded and named like the weight's, and the rank is replicated."""
    base = placement_of(layer.weight)
    leading = [*range(len(layer.stack)), *layer.axes("b")]
    follows = [[*leading, *layer.axes("i"), None], [*leading, None, *layer.axes("o")]]
    if settings.dora:
        follows.append([*leading, *layer.axes("o")])
    return [
        base.derive(tuple(settings.rank if n is None else base.shape[n] for n in axes), axes)
        for axes in follows
    ]


def _initial(layer: Layer, places: list[Placement], dtype: np.dtype, seed: Seed) -> list[Any]:
    """One factor is drawn as PEFT draws it, and the others are zero."""
    if is_abstract(layer.weight):
        return [jax.ShapeDtypeStruct(p.shape, dtype, sharding=p.sharding) for p in places]
    drawn, shape = int(layer.is_embedding), places[layer.is_embedding].shape
    values: list[Any] = [np.zeros(place.shape, dtype) for place in places]
    noise = seed.named(layer.name).noise(shape, normal=layer.is_embedding)
    if not layer.is_embedding:
        fan_in = math.prod(layer.weight.shape[axis] for axis in layer.axes("i"))
        noise = (2 * noise - 1) / math.sqrt(fan_in)
    values[drawn] = noise.astype(dtype)
    return [put(value, place.sharding) for value, place in zip(values, places, strict=True)]
