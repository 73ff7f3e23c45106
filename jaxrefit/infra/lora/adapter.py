"""The adapter that a layer holds as ``lora``."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from jaxrefit.core.bits import Shape
from jaxrefit.infra.compressed import Weight, placement_of
from jaxrefit.infra.kinds import Layer
from jaxrefit.infra.lora import algebra
from jaxrefit.infra.placement import Placement, compute, is_abstract, sharding_of


@dataclass(frozen=True, kw_only=True)
class Settings:
    """``lookup_only`` marks an embedding's adapter that a tied head does not see, as in PEFT."""

    rank: int
    alpha: float
    dropout: float = 0.0
    rslora: bool = False
    dora: bool = False
    lookup_only: bool = False

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rslora else self.rank)


class Adapter(nnx.Module):
    """The factors ``lora_a`` and ``lora_b``, and for DoRA ``magnitude_offset``.

    DoRA's magnitude is kept as its distance from the norm of the base weight. So a fresh adapter
    is exactly a no-op, stays one if the base is then quantized, and survives a cast to bfloat16.
    """

    def __init__(self, layer: Layer, settings: Settings, dtype: np.dtype, key: jax.Array) -> None:
        self.settings, self.roles = settings, layer.roles
        places = _places(layer, settings)
        values = compute(
            _initial,
            [key],
            tuple(place.sharding for place in places),
            abstract=is_abstract(layer.weight),
            shapes=tuple(place.shape for place in places),
            fan_in=math.prod(layer.weight.shape[axis] for axis in layer.axes("i")),
            is_embedding=layer.is_embedding,
            dtype=dtype,
        )
        self.lora_a, self.lora_b, *offset = (
            place.variable(nnx.LoRAParam, value)
            for place, value in zip(places, values, strict=True)
        )
        if settings.dora:
            self.magnitude_offset = offset[0]
        if settings.dropout and not layer.is_embedding:
            keys = jax.random.split(jax.random.fold_in(key, 1), layer.stack)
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


def _initial(
    key: jax.Array, *, shapes: tuple[Shape, ...], fan_in: int, is_embedding: bool, dtype: np.dtype
) -> tuple[jax.Array, ...]:
    """One factor is zero, and the other is drawn as PEFT draws it."""
    values = [jnp.zeros(shape, dtype) for shape in shapes]
    if is_embedding:
        values[1] = jax.random.normal(key, shapes[1]).astype(dtype)
    else:
        uniform = functools.partial(jax.random.uniform, minval=-1, maxval=1)
        values[0] = (uniform(key, shapes[0]) / math.sqrt(fan_in)).astype(dtype)
    return tuple(values)
