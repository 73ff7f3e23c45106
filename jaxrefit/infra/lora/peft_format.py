"""PEFT's form of an adapter: ``adapter_config.json``, and the tensors of each module."""

import collections
import json
import logging
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import msgspec
import numpy as np

from jaxrefit.core.dtypes import Shape
from jaxrefit.core.errors import InputError, MismatchError, StoreError, check_count, check_flag
from jaxrefit.files.access import parse_object, read_limited
from jaxrefit.files.buckets import Location
from jaxrefit.infra.layers import Layer, has_several_weights, weight_names
from jaxrefit.infra.lora import algebra
from jaxrefit.infra.lora.adapter import (
    Adapter,
    Settings,
    check_alpha,
    check_dropout,
    check_rank,
    factor_places,
)
from jaxrefit.infra.lora.peft_fused import Cut
from jaxrefit.infra.placement import compute, gathered, has_values, put
from jaxrefit.infra.surgery import Site

logger = logging.getLogger(__name__)

_MAX_BYTES = 2**24
_UNSUPPORTED = (
    "alora_invocation_tokens",
    "layer_replication",
    "lora_bias",
    "trainable_token_indices",
)
# PEFT turns its variants on with keys named use_* and *_config. These leave the result alone.
_KNOWN = ("use_dora", "use_rslora", "eva_config", "megatron_config", "runtime_config")
_INITS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")


class PeftConfig:
    def __init__(self, path: Location) -> None:
        self._path, self._values = path, _read(path)
        values = self._values
        if values.get("peft_type") != "LORA":
            raise InputError(f"{path}: expected peft_type LORA, found {values.get('peft_type')!r}.")
        for key, value in values.items():
            variant = key.startswith("use_") or key.endswith("_config")
            if (
                (value and (key in _UNSUPPORTED or (variant and key not in _KNOWN)))
                or (key == "bias" and value != "none")
                or (key == "init_lora_weights" and value not in _INITS_THAT_KEEP_THE_BASE)
            ):
                raise InputError(
                    f"{path}: {key}={value!r:.80} changes the result, and jaxrefit does not "
                    "implement it. Merge the adapter in PEFT, and load the merged weights."
                )

    def settings(self, name: str) -> Settings:
        """The settings of the module that PEFT calls ``name``."""
        dropout = self._values.get("lora_dropout", 0.0)
        return Settings(
            rank=check_rank(*self._for_module(name, "rank_pattern", "r")),
            alpha=check_alpha(*self._for_module(name, "alpha_pattern", "lora_alpha")),
            dropout=check_dropout(f"{self._path}: lora_dropout", dropout),
            rslora=self._flag("use_rslora"),
            dora=self._flag("use_dora"),
        )

    def saves_whole(self, name: str) -> bool:
        """Whether a module is one of ``modules_to_save``, or is inside one."""
        return any(f"{entry}." in f"{name}." for entry in self._names("modules_to_save"))

    def targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{entry}") for entry in self._names("target_parameters"))

    @property
    def base_names(self) -> list[object]:
        """What the file records of its base model: its name and its class."""
        return [self._values.get(key) for key in ("base_model_name_or_path", "auto_mapping")]

    @property
    def may_swap_experts(self) -> bool:
        """Before 0.19, PEFT always took the second axis of packed experts for their inputs."""
        release = re.match(r"0\.(\d{1,9})", str(self._values.get("peft_version")))
        return release is not None and int(release[1]) < 19

    def _names(self, key: str) -> list[str]:
        try:
            return msgspec.convert(self._values.get(key) or [], list[str])
        except msgspec.ValidationError as error:
            raise InputError(f"{self._path}: {key}: {error}.") from None

    def _flag(self, key: str) -> bool:
        return check_flag(f"{self._path}: {key}", self._values.get(key, False))

    def _for_module(self, name: str, patterns: str, default: str) -> tuple[str, Any]:
        try:
            for pattern, value in (self._values.get(patterns) or {}).items():
                if re.match(rf"(.*\.)?({pattern})$", name):
                    return f"{self._path}: {patterns}[{pattern!r}]", value
        except (AttributeError, re.error) as error:
            raise InputError(
                f"{self._path}: {patterns}: expected a mapping from regular expressions: {error}."
            ) from None
        return f"{self._path}: {default}", self._values.get(default, 8)


def config_text(
    settings: Mapping[str, Settings],
    parameters: Sequence[str],
    saved: Sequence[str],
    base_model: str | None,
) -> str:
    """The file for adapters with these settings, of which ``parameters`` are not on modules."""
    shared = {}
    for key, field in (("lora_dropout", "dropout"), ("use_dora", "dora"), ("use_rslora", "rslora")):
        owners = {getattr(one, field): name for name, one in settings.items()}
        if len(owners) > 1:
            raise InputError(
                f"PEFT has one {key} for a whole adapter, but {' and '.join(owners.values())} "
                "differ in it. Give them the same."
            )
        shared[key] = next(iter(owners))
    if parameters and shared["use_dora"]:
        raise InputError(
            f"{parameters[0]}: PEFT has no DoRA on packed experts or other bare parameters. Fold "
            "the adapters, or give each expert a name of its own with rename=."
        )
    if parameters and shared["lora_dropout"]:
        logger.warning("lora_dropout is saved as 0, since PEFT has none on packed experts.")
        shared["lora_dropout"] = 0.0

    def split(field: str) -> tuple[Any, dict[str, Any]]:
        values = {name: _plain(getattr(one, field)) for name, one in settings.items()}
        usual = collections.Counter(values.values()).most_common(1)[0][0]
        # PEFT sorts the patterns when it saves, so they must not overlap.
        return usual, {f"^{re.escape(name)}": x for name, x in values.items() if x != usual}

    (rank, ranks), (alpha, alphas) = split("rank"), split("alpha")
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": base_model,
        "bias": "none",
        "target_modules": sorted(set(settings) - set(parameters)),
        "r": rank,
        "rank_pattern": ranks,
        "lora_alpha": alpha,
        "alpha_pattern": alphas,
        **shared,
    }
    for key, names in (("target_parameters", parameters), ("modules_to_save", saved)):
        if names:
            config[key] = sorted(names)
    return json.dumps(config, indent=2, sort_keys=True) + "\n"


def _plain(number: float) -> float:
    return int(number) if number == int(number) else number


def _read(path: Location) -> dict[str, Any]:
    try:
        text = read_limited(path, _MAX_BYTES)
    except OSError as error:
        raise StoreError(f"{path}: cannot read it: {error.strerror or error}.") from error
    try:
        return parse_object(text)
    except ValueError as error:
        raise InputError(f"{path}: expected a JSON object: {error}.") from None


# Maps our path to the name in PyTorch, or to the names of the modules that our weight is cut into,
# which may come with their widths.
Rename = Callable[[str], str | Sequence[str] | Mapping[str, int]]
Tensors = dict[str, np.ndarray]  # Those of one module, by suffix.

LINEAR = ("lora_A.weight", "lora_B.weight")
EMBEDDING = ("lora_embedding_A", "lora_embedding_B")
MAGNITUDE = "lora_magnitude_vector"
BASE = ("base_layer.weight", "base_layer.bias")


def renamed(path: str, rename: Rename | None) -> str | Cut:
    name = path if rename is None else rename(path)
    if isinstance(name, str):
        return name
    is_several = isinstance(name, list | tuple | Mapping) and len(name) > 0
    if not (is_several and all(isinstance(x, str) for x in name)):
        raise InputError(
            f"rename: expected a string, a list of them or a mapping from them to widths for "
            f"{path}, found {name!r}."
        )
    if not isinstance(name, Mapping):
        return Cut(tuple(name), None)
    widths = [check_count(f"rename: the width of {key}", name[key], 1) for key in name]
    return Cut(tuple(name), tuple(widths))


def names_of(site: Site, attribute: str, rename: Rename | None) -> list[str | Cut]:
    """PEFT's name for a weight, from each of its paths, with ``*`` still in it."""
    own = (attribute,) if has_several_weights(site.module) else ()
    return [renamed(".".join((*path, *own)), rename) for path in site.paths]


def packed_with(layer: Layer, name: str, rename: Rename | None) -> list[Layer]:
    """The expert weights of a layer that PyTorch joins, as gate and up are in ``gate_up_proj``."""
    site = layer.site
    others = weight_names(site.module) if "b" in layer.roles else []
    joined = [Layer.at(site, x) for x in others if name in names_of(site, x, rename)]
    return joined or [layer]


def numbered(name: str, n: int) -> str:
    return name.replace("*", str(n))


def check_name(site: Site, name: str, taken: Collection[str]) -> None:
    if not name or name in taken:
        raise InputError(
            f"{site.name}: expected a name of its own in PEFT, found {name!r}. Give "
            "it one with rename=, and for stacked layers put * where the number goes."
        )


class LowRank(NamedTuple):
    """The adapter of one layer of a stack, on the host, with its weight seen as matrices.

    Attributes:
        a: (matrices, inputs, rank). There is one matrix, or one for each expert.
        b: (matrices, rank, outputs).
        magnitude: DoRA's (matrices, outputs), whole and not as an offset, or None.
        settings: The adapter's settings.
    """

    a: np.ndarray
    b: np.ndarray
    magnitude: np.ndarray | None
    settings: Settings

    def outputs(self, columns: slice) -> "LowRank":
        magnitude = None if self.magnitude is None else self.magnitude[:, columns]
        return self._replace(b=self.b[..., columns], magnitude=magnitude)

    def matrix(self, n: int) -> "LowRank":
        magnitude = None if self.magnitude is None else self.magnitude[n : n + 1]
        return LowRank(self.a[n : n + 1], self.b[n : n + 1], magnitude, self.settings)

    def rescaled(self, settings: Settings) -> "LowRank":
        """The same update, at another scale and at a rank that may be higher."""
        spare, ratio = settings.rank - self.settings.rank, self.settings.scale / settings.scale
        b = self.b if ratio == 1 else self.b.astype(np.float32) * np.float32(ratio)
        a, b = np.pad(self.a, [(0, 0), (0, 0), (0, spare)]), np.pad(b, [(0, 0), (0, spare), (0, 0)])
        return LowRank(a, b, self.magnitude, settings)


def join_outputs(parts: Sequence[LowRank | None], columns: Sequence[slice]) -> LowRank:
    """One adapter for matrices that each take some ``columns``. None is one without an adapter.

    Parts with equal ``a`` keep their rank. Otherwise the ranks add up, and ``b`` is block-diagonal.
    """
    present = [part for part in parts if part is not None]
    first = present[0]
    if len(parts) == 1:
        return first
    shared = all(np.array_equal(part.a, first.a) for part in present)
    a = first.a if shared else np.concatenate([part.a for part in present], -1)
    settings = first.settings.at_rank(a.shape[-1])
    outputs = max(own.stop for own in columns)
    b = np.zeros((len(a), settings.rank, outputs), np.result_type(first.b, np.float32))
    magnitude = np.full((len(a), outputs), np.nan, np.float32) if settings.dora else None
    row = 0
    for part, own in zip(parts, columns, strict=True):
        if part is not None:
            rank, ratio = part.settings.rank, part.settings.scale / first.settings.scale
            b[:, row : row + rank, own] = part.b.astype(b.dtype) * ratio
            row += 0 if shared else rank
            if magnitude is not None:
                magnitude[:, own] = part.magnitude
    return LowRank(a, b, magnitude, settings)


def join_matrices(parts: Sequence[LowRank | None]) -> LowRank:
    """One adapter for all the experts of a layer. None is an expert that has no adapter."""
    widest = max((part for part in parts if part is not None), key=lambda x: x.settings.rank)
    unchanged = None if widest.magnitude is None else np.full(widest.magnitude.shape, np.nan)
    absent = widest._replace(b=np.zeros_like(widest.b), magnitude=unchanged)
    alike = [absent if part is None else part.rescaled(widest.settings) for part in parts]
    a, b, magnitudes, _ = zip(*alike, strict=True)
    magnitude = None if unchanged is None else np.concatenate(magnitudes)
    return LowRank(np.concatenate(a), np.concatenate(b), magnitude, widest.settings)


def from_adapter(layer: Layer, adapter: Adapter) -> list[LowRank]:
    """An adapter on the host, for each layer of its stack."""
    if not has_values(adapter.factors):
        raise InputError(f"{layer.site.name}: expected an adapter with values, found shapes alone.")
    settings = adapter.settings
    batch, inputs, outputs = map(layer.size, "bio")
    a, b, offset = jax.tree.map(lambda x: layer.stack_first(gathered(x)), adapter.factors)
    a, b = a.reshape(-1, batch, inputs, settings.rank), b.reshape(-1, batch, settings.rank, outputs)
    magnitudes: Any = [None] * len(a)
    if offset is not None:
        magnitudes = (offset.astype(np.float32) + _norm(layer)).reshape(-1, batch, outputs)
    return [LowRank(*arrays, settings) for arrays in zip(a, b, magnitudes, strict=True)]  # type: ignore[call-arg]


def to_factors(layer: Layer, stack: Sequence[LowRank], dtype: np.dtype) -> list[jax.Array]:
    """The inverse of ``from_adapter``. A magnitude of NaN stands for that of the base weight."""
    settings = stack[0].settings
    arrays = [np.stack([one.a for one in stack]), np.stack([one.b for one in stack])]
    if settings.dora:
        magnitude = np.stack([one.magnitude for one in stack]).astype(np.float32)  # type: ignore[misc]
        arrays.append(
            np.where(np.isnan(magnitude), 0, magnitude - _norm(layer).reshape(magnitude.shape))
        )
    return [
        put(layer.restacked(array, place.shape).astype(dtype), place.sharding)
        for array, place in zip(arrays, factor_places(layer, settings), strict=True)
    ]


def to_tensors(adapter: LowRank, *, embedding: bool) -> Tensors:
    """PEFT packs the experts of ``a`` before its rank, and those of ``b`` after it."""
    a, b = adapter.a.transpose(0, 2, 1), adapter.b.transpose(2, 1, 0)
    names = EMBEDDING if embedding else LINEAR
    tensors = {names[0]: a.reshape(-1, a.shape[-1]), names[1]: b.reshape(len(b), -1)}
    return tensors if adapter.magnitude is None else tensors | {MAGNITUDE: adapter.magnitude[0]}


def from_tensors(
    name: str, tensors: Tensors, settings: Settings, layer: Layer, matrices: int, outputs: int
) -> LowRank:
    """The inverse of ``to_tensors``, for a module that adapts ``outputs`` outputs of ``layer``."""
    a, b = EMBEDDING if layer.is_embedding else LINEAR
    rows = matrices * settings.rank
    shapes: dict[str, Shape] = {a: (rows, layer.size("i")), b: (outputs, rows)}
    if settings.dora:
        shapes[MAGNITUDE] = (outputs,)
    for suffix in sorted({*shapes, *tensors}.difference(BASE)):
        expected, found = shapes.get(suffix), getattr(tensors.get(suffix), "shape", None)
        if expected != found:
            raise MismatchError(
                f"{name}.{suffix}: for {layer.site.name} at rank {settings.rank}, expected "
                f"{expected or 'no such tensor'}, found {found or 'none'}. The adapter is for "
                "another model, or does not agree with its config."
            )
    if settings.dora and np.isnan(tensors[MAGNITUDE]).any():
        raise MismatchError(f"{name}.{MAGNITUDE}: expected numbers, found NaN.")
    return LowRank(
        tensors[a].reshape(matrices, settings.rank, -1).transpose(0, 2, 1),
        tensors[b].reshape(outputs, settings.rank, matrices).transpose(2, 1, 0),
        tensors[MAGNITUDE][None] if settings.dora else None,
        settings,
    )


def as_head(tensors: Tensors) -> Tensors:
    """The adapter of a head that is tied to an embedding with this one."""
    return {LINEAR[0]: tensors[EMBEDDING[1]].T, LINEAR[1]: tensors[EMBEDDING[0]].T}


def _norm(layer: Layer) -> np.ndarray:
    if not has_values(layer.weight):
        raise InputError(f"{layer.name}: DoRA needs its values, found shapes alone. Load it first.")
    weight, options = layer.weight.get_value(), {"stack_axis": layer.stack_axis}
    return gathered(compute(algebra.norm, [weight], None, roles=layer.roles, **options))  # type: ignore[arg-type]
