"""How a quantized Hugging Face checkpoint stores its weights, as its config and tensors tell."""

import fnmatch
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from jaxrefit.core.dtypes import DTYPES, Shape
from jaxrefit.core.errors import InputError, MismatchError, shown
from jaxrefit.files.safetensors_io import TensorInfo

Scheme = Literal["fp8", "fp8-ue8m0", "int4", "mxfp4", "nvfp4"]
Tensors = Mapping[str, TensorInfo]

_FLOATS = ("float32", "bfloat16", "float16")
_EXPONENTS = ("float8_e8m0fnu", "uint8")
_SUPPORTED = (
    "jaxrefit follows block-wise fp8, gpt-oss's mxfp4, and the nvfp4 and the symmetric, grouped "
    "int4 of compressed-tensors."
)
_SKIP_LISTS = ("modules_to_not_convert", "ignored_layers", "ignore")
# What calibration measured of the activations. No float weight stands for these.
_CALIBRATION = re.compile(r".*\.(input_scale|input_global_scale|activation_scale|[qkv]_scale)")
# Loaders take these for quantized unless the config lists them.
_LINEAR = re.compile(r".*\.((q|k|v|o|gate|up|down)_proj|in_proj_\w+|qkv|\w*fc\d)\.weight")


class UnknownSchemeError(InputError):
    """The checkpoint may be sound, but jaxrefit cannot decode or make it."""


@dataclass(frozen=True, kw_only=True)
class StoredWeight:
    """One quantized weight.

    Attributes:
        scheme: Its format.
        shape: The shape of the float weight, as transformers holds it.
        block: The shape of a block on its last two axes.
        scale_dtype: The dtype of the blocks' scales.
        codes, scales: The names of those tensors.
        global_scale: The name of NVFP4's scale for the whole weight.
        shape_tensor: The name of the tensor in which int4 records ``shape``.
    """

    scheme: Scheme
    shape: Shape
    block: tuple[int, int]
    scale_dtype: np.dtype
    codes: str
    scales: str
    global_scale: str | None = None
    shape_tensor: str | None = None

    @property
    def names(self) -> list[str]:
        """All of its tensors."""
        names = (self.codes, self.scales, self.global_scale, self.shape_tensor)
        return [name for name in names if name is not None]

    @property
    def is_transposed(self) -> bool:
        """gpt-oss's weights are (experts, inputs, outputs), and its files have the inputs last."""
        return self.scheme == "mxfp4"


def quantization_config(config: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    for section in (config, (config or {}).get("text_config")):
        if isinstance(section, Mapping) and isinstance(section.get("quantization_config"), Mapping):
            return section["quantization_config"]
    return None


def quantized_weights(
    config: Mapping[str, Any] | None, tensors: Tensors, where: str
) -> dict[str, StoredWeight]:
    """Each quantized weight, by the name that it has as a float.

    The config gives the scheme. The tensors tell which weights it was applied to, since every
    loader reads a config's list of exceptions in a way of its own.
    """
    settings = quantization_config(config)
    if settings is None:
        raise InputError(f"{where}: expected a quantization_config in config.json, found none.")
    readers = {"fp8": _fp8, "mxfp4": _mxfp4, "compressed-tensors": _compressed_tensors}
    _require(settings, "quant_method", list(readers), where)
    weights = dict(readers[settings["quant_method"]](settings, tensors, where))
    if not weights:
        raise MismatchError(
            f"{where}: the quantization_config says {settings['quant_method']}, but no tensor is "
            "stored that way. Remove it from the config, or quantize with export.quantize_like."
        )
    return weights


def is_calibration(name: str) -> bool:
    return _CALIBRATION.fullmatch(name) is not None


def _fp8(
    settings: Mapping[str, Any], tensors: Tensors, where: str
) -> Iterator[tuple[str, StoredWeight]]:
    _require(settings, "fmt", [None, "e4m3"], where)
    _require(settings, "scale_fmt", [None, "float", "ue8m0"], where)
    _require(settings, "expert_dtype", [None, "fp8"], where)
    block = settings.get("weight_block_size")
    if not (isinstance(block, list | tuple) and len(block) == 2 and all(map(_is_size, block))):
        raise _unknown(where, f"fp8 with weight_block_size={shown(block)}")
    for name, (shape, dtype) in tensors.items():
        scales = f"{name}_scale_inv"
        if dtype != DTYPES["float8_e4m3fn"] and scales not in tensors:
            continue
        if scales not in tensors or len(shape) < 2:
            raise _unknown(where, f"fp8 in which {name} is no matrix with a {scales}")
        _expect(tensors, name, shape, ["float8_e4m3fn"], where)
        counts = (math.ceil(shape[-2] / block[0]), math.ceil(shape[-1] / block[1]))
        _expect(tensors, scales, (*shape[:-2], *counts), [*_FLOATS, *_EXPONENTS], where)
        scale_dtype = tensors[scales].dtype
        is_power = settings.get("scale_fmt") == "ue8m0" or scale_dtype.name in _EXPONENTS
        stored = StoredWeight(
            scheme="fp8-ue8m0" if is_power else "fp8",
            shape=shape,
            block=(block[0], block[1]),
            scale_dtype=scale_dtype,
            codes=name,
            scales=scales,
        )
        yield name, stored


def _mxfp4(
    settings: Mapping[str, Any], tensors: Tensors, where: str
) -> Iterator[tuple[str, StoredWeight]]:
    for codes, (shape, _) in tensors.items():
        if not codes.endswith("_blocks") or len(shape) != 4:
            continue
        name = codes.removesuffix("_blocks")
        experts, outputs, blocks, _ = shape
        _expect(tensors, codes, (experts, outputs, blocks, 16), ["uint8"], where)
        _expect(tensors, f"{name}_scales", (experts, outputs, blocks), ["uint8"], where)
        stored = StoredWeight(
            scheme="mxfp4",
            shape=(experts, 32 * blocks, outputs),
            block=(32, 1),
            scale_dtype=DTYPES["uint8"],
            codes=codes,
            scales=f"{name}_scales",
        )
        yield name, stored


def _compressed_tensors(
    settings: Mapping[str, Any], tensors: Tensors, where: str
) -> Iterator[tuple[str, StoredWeight]]:
    int4_sizes = _check_groups(settings, where)
    for codes, (shape, dtype) in tensors.items():
        if not codes.endswith(".weight_packed") or len(shape) != 2:
            continue
        name = codes.removesuffix("_packed")
        scales = f"{name}_scale"
        outputs, words = shape
        is_int4 = dtype == np.int32 and bool(int4_sizes)
        if is_int4:
            inputs = 8 * words
            found = tensors[scales].shape if scales in tensors else None
            size = next((n for n in int4_sizes if found == (outputs, inputs / n)), int4_sizes[0])
            _expect(tensors, scales, (outputs, math.ceil(inputs / size)), _FLOATS, where)
            _expect(tensors, f"{name}_shape", (2,), ["int64", "int32"], where)
        else:
            inputs = 2 * words
            size = 16
            _expect(tensors, codes, shape, ["uint8"], where)
            _expect(tensors, scales, (outputs, math.ceil(inputs / size)), ["float8_e4m3fn"], where)
            _expect(tensors, f"{name}_global_scale", None, ["float32"], where)
        stored = StoredWeight(
            scheme="int4" if is_int4 else "nvfp4",
            shape=(outputs, inputs),
            block=(1, size),
            scale_dtype=tensors[scales].dtype,
            codes=codes,
            scales=scales,
            global_scale=None if is_int4 else f"{name}_global_scale",
            shape_tensor=f"{name}_shape" if is_int4 else None,
        )
        yield name, stored


def _check_groups(settings: Mapping[str, Any], where: str) -> list[int]:
    """Checks the ``config_groups`` of compressed-tensors, and returns int4's group sizes."""
    for key in ("sparsity_config", "transform_config"):
        _require(settings, key, [None, {}], where)
    groups = settings.get("config_groups")
    if not isinstance(groups, Mapping) or not groups:
        raise _unknown(where, f"config_groups={shown(groups)}")
    int4_sizes = []
    for group in groups.values():
        if not isinstance(group, Mapping) or not isinstance(group.get("weights"), Mapping):
            raise _unknown(where, f"a config group without weights, {shown(group)}")
        weights = {"format": group.get("format") or settings.get("format"), **group["weights"]}
        _require(weights, "format", ["pack-quantized", "nvfp4-pack-quantized"], where)
        _require(weights, "num_bits", [4], where)
        _require(weights, "symmetric", [None, True], where)
        _require(weights, "actorder", [None, False, "weight", "static"], where)
        if weights["format"] == "nvfp4-pack-quantized":
            _require(weights, "group_size", [16], where)
            continue
        _require(weights, "strategy", [None, "group"], where)
        if not _is_size(weights.get("group_size")):
            raise _unknown(where, f"group_size={shown(weights.get('group_size'))}")
        int4_sizes.append(weights["group_size"])
    return int4_sizes


def _is_size(value: object) -> bool:
    return type(value) is int and value > 0


def _require(settings: Mapping[str, Any], key: str, allowed: list[Any], where: str) -> None:
    if settings.get(key) not in allowed:
        raise _unknown(where, f"{key}={shown(settings.get(key))}")


def _unknown(where: str, what: str) -> UnknownSchemeError:
    return UnknownSchemeError(f"{where}: its quantization_config has {what}. {_SUPPORTED}")


def _expect(tensors: Tensors, name: str, shape: Shape | None, dtypes: Any, where: str) -> None:
    """A ``shape`` of None stands for a single element."""
    found = tensors.get(name)
    if found is not None and found.dtype.name in dtypes:
        is_single = shape is None and math.prod(found.shape) == 1
        if is_single or found.shape == shape:
            return
    raise MismatchError(
        f"{where}: {name}: by the quantization_config, expected {' or '.join(dtypes)}"
        f"{[1] if shape is None else list(shape)}, found {found or 'no such tensor'}."
    )


def check_against_config(config: Mapping[str, Any] | None, tensors: Tensors, where: str) -> None:
    """Refuses tensors that a loader would misread under this config, if it is of a known scheme."""
    settings = quantization_config(config)
    if settings is None:
        return
    try:
        weights = quantized_weights(config, tensors, where)
    except UnknownSchemeError:
        return
    skipped = [str(entry) for key in _SKIP_LISTS for entry in settings.get(key) or []]
    for name in weights:
        if entry := next((x for x in skipped if _is_listed(name, x)), None):
            raise MismatchError(
                f"{where}: {name} is quantized, but the quantization_config leaves out {entry!r}. "
                "Quantize with export.quantize_like, or correct the config."
            )
    if settings["quant_method"] != "fp8" or skipped:
        return
    for name, info in tensors.items():
        if name not in weights and len(info.shape) == 2 and _LINEAR.fullmatch(name):
            raise MismatchError(
                f"{where}: {name} is {info.dtype}, but the quantization_config leaves nothing "
                "out. List its module in modules_to_not_convert, or quantize it."
            )


def _is_listed(name: str, entry: str) -> bool:
    if entry.startswith("re:"):
        return re.match(entry.removeprefix("re:"), name.rpartition(".")[0]) is not None
    return f".{entry}." in f".{name}." or ("*" in entry and fnmatch.fnmatchcase(name, f"{entry}.*"))


def check_scale_format(config: Mapping[str, Any] | None, name: str, tensor: np.ndarray) -> None:
    """Under ``scale_fmt: ue8m0``, loaders keep only the exponent of a scale."""
    if not name.endswith("_scale_inv") or tensor.dtype.name not in _FLOATS:
        return
    if (quantization_config(config) or {}).get("scale_fmt") != "ue8m0":
        return
    fractions, _ = np.frexp(np.asarray(tensor, np.float32))
    if (fractions > 0.5).any():
        raise MismatchError(
            f"{name}: the config has scale_fmt ue8m0, so expected powers of two, found other "
            "scales. Quantize with export.quantize_like(checkpoint), which follows the config."
        )
