"""The adapter that a layer holds: its settings, its first values and its factors."""

import functools
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from jaxrefit.arrays.sharding import jax_holds
from jaxrefit.core.dtypes import Shape, is_float, parse_dtype
from jaxrefit.core.errors import InputError, check_count, is_finite, shown
from jaxrefit.infra.compressed import Weight, placement_of
from jaxrefit.infra.layers import Layer
from jaxrefit.infra.lora import algebra
from jaxrefit.infra.placement import Placement, compute, has_values, is_abstract, put, sharding_of

_MAX_RANK = 2**16
SCALE_KEY = "lora_scale"  # The metadata of `lora_b` that tells a state its scale.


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

    def at_rank(self, rank: int) -> "Settings":
        """The settings with the same scale at another rank."""
        growth = rank / self.rank
        return replace(
            self, rank=rank, alpha=self.alpha * (math.sqrt(growth) if self.rslora else growth)
        )


def check_rank(name: str, value: object) -> int:
    if (rank := check_count(name, value, 1)) > _MAX_RANK:
        raise InputError(f"{name}: expected a rank of at most {_MAX_RANK}, found {shown(rank)}.")
    return rank


def check_alpha(name: str, value: Any) -> float:
    if not is_finite(value) or float(value) <= 0:
        raise InputError(f"{name}: expected a positive number, found {shown(value)}.")
    return float(value)


def check_dropout(name: str, value: Any) -> float:
    if not is_finite(value) or not 0 <= float(value) < 1:
        raise InputError(
            f"{name}: expected a rate of at least 0 and below 1, found {shown(value)}."
        )
    return float(value)


def check_dtype(value: Any) -> np.dtype:
    dtype = parse_dtype(value)
    if dtype is None or not is_float(dtype) or dtype.itemsize < 2 or not jax_holds(dtype):
        raise InputError(f"param_dtype: expected a type such as float32, found {shown(value)}.")
    return dtype


class Seed(NamedTuple):
    """The source of an adapter's random numbers, which are drawn on the host where possible.

    JAX's generator would compile a program for each shape, which takes seconds.
    """

    words: tuple[Any, ...]  # Each a uint32, which may be traced.

    @staticmethod
    def drawn_from(rngs: nnx.Rngs | None) -> "Seed":
        if rngs is None:
            return Seed((0, 0, 0))  # The key and the count of nnx.Rngs(0).
        if not isinstance(rngs, nnx.Rngs) or not ("params" in rngs or "default" in rngs):
            raise InputError(
                f"rngs: expected nnx.Rngs with a default or a params stream, found {rngs!r:.80}. "
                "Pass nnx.Rngs(seed)."
            )
        stream = rngs.params
        if stream.key.shape:
            raise InputError(
                f"rngs: expected one key, found {stream.key.shape}. It seeds a whole stack."
            )
        seed = Seed((*jax.random.key_data(stream.key[...]), stream.count[...]))
        stream()
        return seed

    def named(self, name: str) -> "Seed":
        """A layer's numbers come from its path, and not from which other layers were chosen."""
        return Seed((*self.words, zlib.crc32(name.encode())))

    def key(self) -> jax.Array:
        return functools.reduce(jax.random.fold_in, self.words, jax.random.key(0))

    def noise(self, shape: Shape, *, normal: bool) -> Any:
        """In float32: standard normal, or else uniform from 0 to 1."""
        if not has_values(self.words):
            return (jax.random.normal if normal else jax.random.uniform)(self.key(), shape)
        rng = np.random.default_rng(list(map(int, self.words)))
        return (rng.standard_normal if normal else rng.random)(shape, np.float32)


class Adapter(nnx.Module):
    """The factors ``lora_a`` and ``lora_b``, and for DoRA ``magnitude_offset``.

    DoRA's magnitude is kept as its distance from the norm of the base weight. So a fresh adapter
    is exactly a no-op, stays one if the base is then quantized, and survives a cast to bfloat16.

    Attributes:
        peft_widths: If PEFT held this as adapters of unequal widths, those widths, for saving it.
            None stands for a module that had no adapter.
    """

    peft_widths: tuple[int | None, ...] = ()

    def __init__(self, layer: Layer, settings: Settings, values: Sequence[Any], seed: Seed) -> None:
        self.settings, self.roles, self._stack_axis = settings, layer.roles, layer.stack_axis
        self.lora_a, self.lora_b, *offset = (
            place.variable(nnx.LoRAParam, value)
            for place, value in zip(factor_places(layer, settings), values, strict=True)
        )
        self.lora_b.set_metadata(**{SCALE_KEY: settings.scale})
        if settings.dora:
            self.magnitude_offset = offset[0]
        if settings.dropout and not layer.is_embedding:
            keys = jax.random.split(seed.named(layer.name).named("dropout").key(), layer.stack)
            self.dropout = nnx.Dropout(settings.dropout)
            self.dropout.rngs = nnx.RngStream(keys, tag="dropout")

    @property
    def factors(self) -> algebra.Factors:
        offset = self.magnitude_offset.get_value() if self.settings.dora else None
        return algebra.Factors(self.lora_a.get_value(), self.lora_b.get_value(), offset)

    def has_effect(self) -> bool:
        """False only if the values show that the adapter changes nothing, as a fresh one does."""
        a, b, offset = self.factors
        if not has_values(a, b):
            return True
        with jax.ensure_compile_time_eval():
            return bool((a.any() and b.any()) or (offset is not None and offset.any()))

    def folded(self, weight: Weight, *, frozen: bool = False, dropout: bool = False) -> jax.Array:
        """The weight with the adapter added in.

        With ``frozen``, the weight passes no gradient. With ``dropout``, input features are dropped
        for all tokens at once, which is all that a weight can express.
        """
        value, mask = weight.get_value(), None
        if dropout and self._drops:
            shape = [n if r == "i" else 1 for n, r in zip(value.shape, self.roles, strict=False)]
            mask = self._dropped(jnp.ones(shape))
        if frozen and not is_abstract(value):
            value = lax.stop_gradient(value)
        return compute(
            algebra.folded,
            [value, self.factors, mask],
            placement_of(weight).sharding,
            roles=self.roles,
            scale=self.settings.scale,
            stack_axis=self._stack_axis,
        )

    def add_to_product(
        self,
        y: jax.Array,
        x: jax.Array,
        weight: jax.Array,
        equation: str,
        precision: Any,
        part: algebra.Part | None = None,
    ) -> jax.Array:
        """Adds the side branch to ``y = einsum(equation, x, weight[part])``."""
        x = self._dropped(x) if self._drops else x
        return compute(
            algebra.adapted_product,
            [y, x, weight if self.settings.dora else None, self.factors],
            sharding_of(y),
            equation=equation,
            roles=self.roles,
            scale=self.settings.scale,
            precision=precision,
            dropped=self._drops,
            part=part,
        )

    def add_to_lookup(self, y: jax.Array, tokens: jax.Array, table: jax.Array) -> jax.Array:
        arrays = [y, tokens, table if self.settings.dora else None, self.factors]
        return compute(algebra.adapted_lookup, arrays, sharding_of(y), scale=self.settings.scale)

    @property
    def _drops(self) -> bool:
        return hasattr(self, "dropout") and not self.dropout.deterministic

    def _dropped(self, x: jax.Array) -> jax.Array:
        stream: Any = self.dropout.rngs
        if stream.key.shape:
            raise InputError(
                f"lora_dropout: expected one layer, found a stack of {stream.key.shape}. Scan over "
                "all of the layer's state, its RNG state included, or use a dropout of 0."
            )
        # MaxText's scan and Tunix's remat discard the new RNG count, so every step would draw the
        # same mask. The bits of `lora_b` change with each update, and are mixed in for that reason.
        b = lax.stop_gradient(self.lora_b.get_value()).astype(np.float32)
        key = jax.random.fold_in(
            stream(), lax.bitcast_convert_type(b, np.uint32).sum(dtype=np.uint32)
        )
        return self.dropout(x, rngs=key)


def factor_places(layer: Layer, settings: Settings) -> list[Placement]:
    """Each axis of a factor is sharded and named like the weight's, and the rank is replicated."""
    batch, inputs, outputs = map(layer.axes, "bio")
    factors = [[*batch, *inputs, None], [*batch, None, *outputs]]
    if settings.dora:
        factors.append([*batch, *outputs])
    return [layer.place_like_weight(axes, [settings.rank]) for axes in factors]


def initial_factors(layer: Layer, settings: Settings, dtype: np.dtype, seed: Seed) -> list[Any]:
    """One factor is drawn as PEFT draws it, and the others are zero."""
    places = factor_places(layer, settings)
    if is_abstract(layer.weight):
        return [jax.ShapeDtypeStruct(p.shape, dtype, sharding=p.sharding) for p in places]
    drawn, shape = int(layer.is_embedding), places[layer.is_embedding].shape
    values: list[Any] = [np.zeros(place.shape, dtype) for place in places]
    noise = seed.named(layer.name).noise(shape, normal=layer.is_embedding)
    if not layer.is_embedding:
        noise = (2 * noise - 1) / math.sqrt(layer.size("i"))
    values[drawn] = noise.astype(dtype)
    return [put(value, place.sharding) for value, place in zip(values, places, strict=True)]
