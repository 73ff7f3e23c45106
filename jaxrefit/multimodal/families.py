"""The rule of each family of Hugging Face image processors, and the settings that it reads."""

import math
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxrefit.core.errors import CorruptError, InputError, is_finite
from jaxrefit.files.access import parse_object
from jaxrefit.multimodal.config import (
    BICUBIC,
    BILINEAR,
    CLIP_MEAN,
    CLIP_STD,
    HALF,
    LANCZOS,
)
from jaxrefit.multimodal.decoding import expanded, named, opened
from jaxrefit.multimodal.settings import Settings, as_count

Fields = dict[str, Any]

MIN_PATCHES = "dynamic_resolution_min_patches"
MAX_PATCHES = "dynamic_resolution_max_patches"
_MAX_FILE_BYTES = 2**24  # A config.json with 21,843 class labels is under 2 MB.


def read_settings(name: str, source: Any, *filenames: str) -> Settings:
    """If ``source`` is a directory, reads the first of ``filenames`` that it has."""
    if not isinstance(source, str | os.PathLike):
        return Settings(source)
    path = expanded(source)
    if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises for a name that is too long.
        present = [filename for filename in filenames if (path / filename).exists()]
        path /= (present or filenames)[0]
    with named(name, path):
        if not os.path.exists(path):  # noqa: PTH110
            raise InputError(
                f"expected a {filenames[0]} or its directory, found no such file. For a model on "
                "the Hub, download that file first."
            )
        with opened(path) as file:
            text = file.read(_MAX_FILE_BYTES + 1)
        if len(text) > _MAX_FILE_BYTES:
            raise InputError(f"expected at most {_MAX_FILE_BYTES:,} bytes, found more.")
        try:
            return Settings(parse_object(text, allow_repeats=True))
        except ValueError as error:
            raise CorruptError(f"expected a JSON object: {error}.") from None


class Family(NamedTuple):
    """``defaults`` is what transformers assumes where a file is silent."""

    read: Callable[[Settings], Fields]
    defaults: Fields


def read_family(family: str, processor: Settings, model: Settings) -> Fields:
    """The fields of a config, from settings that have the family's defaults."""
    fields = _shared_fields(processor, model) | FAMILIES[family].read(processor)
    patch = _patch_size(processor, model)
    if patch is not None and patch[0] != patch[1]:
        raise InputError(f"patch_size: expected a square, found {patch[0]} x {patch[1]}.")
    if family == "idefics3":
        fields["spatial_merge_size"] = model.count("scale_factor")
    own_size = fields.get("img_h"), fields.get("img_w")
    return fields | _resizing_fields(processor, own_size) | {"alpha": "white"}


def read_grid(processor: Settings, model: Settings, *, is_chosen: bool) -> Fields:
    """The fields for ``patch_grid``. If the user chose it, it replaces the processor's resizing."""
    least = processor.get("min_num_patches")
    most = processor.get("max_num_patches")  # Below 1, there is no cap.
    fields = _shared_fields(processor, model) | {
        MIN_PATCHES: None if least is None else as_count("min_num_patches", least, 0),
        MAX_PATCHES: None if most is None else as_count("max_num_patches", most, -1),
        "dynamic_resolution_model_length": processor.count("max_model_len"),
    }
    if is_chosen or (least is None and most is None):
        return fields
    if processor.flag("do_center_crop", False):
        raise _unsupported(processor, "do_center_crop", "False")
    return fields | _resizing_fields(processor, None)


def _patch_size(processor: Settings, model: Settings) -> tuple[int, int] | None:
    patch = processor.size("patch_size", "patch_dim")
    return patch or model.size("patch_size", "vision_config.patch_size")


def _shared_fields(processor: Settings, model: Settings) -> Fields:
    patch = _patch_size(processor, model)
    merge = processor.count("merge_size", "spatial_merge_size") or 1
    ratio = processor.get("downsample_ratio")
    if ratio is not None:
        if not is_finite(ratio) or not 1e-3 <= ratio <= 1:
            raise InputError(f"downsample_ratio: expected 0.001 to 1, found {ratio!r}.")
        merge = round(1 / ratio)
    fields = {
        "patch_dim": patch and patch[0],
        "spatial_merge_size": merge,
        "rescale_factor": 1 / 255,
        "pixel_mean": processor.get("norm_mean", "image_mean"),
        "pixel_std": processor.get("norm_std", "image_std"),
    }
    if not processor.flag("do_rescale", True):
        fields["rescale_factor"] = 1.0
    elif processor.get("rescale_factor") is not None:
        fields["rescale_factor"] = processor.get("rescale_factor")
    if not processor.flag("do_normalize", True):
        fields |= {"pixel_mean": 0.0, "pixel_std": 1.0}
    return fields


def _resizing_fields(processor: Settings, own_size: tuple[Any, Any] | None) -> Fields:
    if not processor.flag("do_resize", True):
        raise InputError("do_resize: expected True, found False. Give patchify the pixels instead.")
    if processor.flag("do_pad", False) and processor.size("pad_size") not in (None, own_size):
        raise _unsupported(processor, "pad_size", "no padding after resizing")
    resample = processor.get("resample")
    return {} if resample is None else {"resample": as_count("resample", resample, 0)}


def _is_short_side(processor: Settings) -> bool:
    """Whether ``size`` is one number that stands for the short side, and not for a square."""
    is_number = isinstance(processor.get("size"), int | float)
    return is_number and not processor.flag("default_to_square", True)


def _read_fixed(processor: Settings) -> Fields:
    size = processor.size("size")
    if size is None or _is_short_side(processor):
        raise _unsupported(processor, "size", "a height and a width")
    if processor.flag("do_center_crop", False) and processor.size("crop_size") != size:
        raise _unsupported(processor, "crop_size", f"no crop after resizing to {size}")
    return {"resize_rule": "fixed", "img_h": size[0], "img_w": size[1]}


def _read_gemma3(processor: Settings) -> Fields:
    if processor.flag("do_pan_and_scan", False):
        raise _unsupported(processor, "do_pan_and_scan", "False")
    return _read_fixed(processor)


def _read_crop(processor: Settings) -> Fields:
    is_pair = processor.size("size") is not None and not _is_short_side(processor)
    # With this setting, transformers takes 224 x 224 whatever the size is.
    is_default = is_pair and processor.size("size") == (224, 224)
    if processor.flag("use_square_size", False) and not is_default:
        raise _unsupported(processor, "use_square_size", "a height and a width in size instead")
    if is_pair:
        return _read_fixed(processor)
    crop = processor.size("crop_size")
    shortest = processor.count("size" if _is_short_side(processor) else "size.shortest_edge")
    if shortest is None or processor.get("size.longest_edge") is not None:
        raise _unsupported(processor, "size", "a shortest_edge alone")
    if not processor.flag("do_center_crop", True):
        raise _unsupported(processor, "do_center_crop", "True")
    if crop is None:
        raise _unsupported(processor, "crop_size", "a height and a width")
    return {"resize_rule": "crop", "shortest_edge": shortest, "img_h": crop[0], "img_w": crop[1]}


def _read_tiles(processor: Settings) -> Fields:
    longest, tile = map(processor.count, ("size.longest_edge", "max_image_size.longest_edge"))
    if longest is None or tile is None:
        raise _unsupported(processor, "max_image_size" if longest else "size", "a longest_edge")
    split = processor.flag("do_image_splitting", True)
    return {
        "resize_rule": "tiles",
        "longest_edge": longest,
        "img_h": tile,
        "img_w": tile,
        "use_tiling": split,
        "use_thumbnail": split,
        "max_num_tiles": math.ceil(longest / tile) ** 2 if split else 1,
    }


def _read_area(processor: Settings) -> Fields:
    least = processor.count("min_pixels", "size.shortest_edge", "size.min_pixels")
    most = processor.count("max_pixels", "size.longest_edge", "size.max_pixels")
    if least is None or most is None or least > most:
        raise _unsupported(processor, "size", "a shortest_edge and a larger longest_edge, as areas")
    return {
        "resize_rule": "area",
        "min_area": least,
        "max_area": most,
        "temporal_patch_size": processor.count("temporal_patch_size") or 2,
        "dynamic_resolution": True,
    }


def _read_gemma4(processor: Settings) -> Fields:
    patch = processor.size("patch_size")
    pool = processor.count("pooling_kernel_size")
    tokens = processor.count("max_soft_tokens")
    assert patch and pool and tokens  # The family has defaults for them.
    return {
        "resize_rule": "fill",
        "spatial_merge_size": pool,
        "max_area": tokens * (pool * patch[0]) ** 2,
        "dynamic_resolution": True,
    }


def _unsupported(processor: Settings, name: str, expected: str) -> InputError:
    return InputError(f"{name}: expected {expected}, found {processor.get(name)!r}.")


HALVES = {"image_mean": HALF, "image_std": HALF}
_CLIP = {"image_mean": CLIP_MEAN, "image_std": CLIP_STD, "resample": BICUBIC}

FAMILIES = {
    "vit": Family(_read_fixed, {**HALVES, "size": 224, "resample": BILINEAR}),
    "siglip": Family(
        _read_fixed,
        {**HALVES, "size": (224, 224), "default_to_square": False, "resample": BICUBIC},
    ),
    "gemma3": Family(_read_gemma3, {**HALVES, "size": 224, "resample": BILINEAR}),
    "gemma4": Family(
        _read_gemma4,
        {
            "image_mean": 0.0,
            "image_std": 1.0,
            "do_normalize": False,
            "resample": BICUBIC,
            "patch_size": 16,
            "pooling_kernel_size": 3,
            "max_soft_tokens": 280,
        },
    ),
    "clip": Family(
        _read_crop,
        {
            **_CLIP,
            "size": 224,
            "default_to_square": False,
            "crop_size": 224,
            "do_center_crop": True,
        },
    ),
    "idefics3": Family(
        _read_tiles,
        {
            **HALVES,
            "size": {"longest_edge": 1456},
            "max_image_size": {"longest_edge": 364},
            "resample": LANCZOS,
        },
    ),
    "qwen2_vl": Family(
        _read_area,
        {
            **_CLIP,
            "size": {"shortest_edge": 3136, "longest_edge": 1003520},
            "patch_size": 14,
            "merge_size": 2,
        },
    ),
}
_FAMILY_OF_NAME = {
    **{name.replace("_", ""): name for name in FAMILIES},
    "bit": "clip",
    "dinov2": "clip",
    "smolvlm": "idefics3",
    "qwen25vl": "qwen2_vl",
}
_CLASS_NAME = re.compile(r"(\w+?)(ImageProcessor|FeatureExtractor)(Fast|Pil)?")


def name_of(processor: Settings) -> str:
    """The class of a processor object, or the class that its settings name."""
    stated = processor.get("image_processor_type", "feature_extractor_type")
    own = type(processor.source).__name__
    return own if stated is None or _CLASS_NAME.fullmatch(own) else str(stated)


def family_of(processor: Settings, model: Settings) -> str | None:
    """By the processor's class; for settings that name none, by the model's type or by their form.

    An unknown class has no family even if its fields look familiar: many, such as ConvNeXt's and
    LLaVA-NeXT's, have CLIP's fields and another rule.
    """
    if match := _CLASS_NAME.match(name_of(processor)):
        known = _CLASS_NAME.fullmatch(name_of(processor))
        return _FAMILY_OF_NAME.get(match[1].lower().replace("_", "")) if known else None
    if (model_type := model.get("model_type")) is not None:
        return _FAMILY_OF_NAME.get(str(model_type).replace("_", ""))
    if processor.get("image_mean") is None or processor.get("size", "max_pixels") is None:
        return None
    if processor.get("crop_pct") is not None:  # ConvNeXt's rule, under ViT's or CLIP's fields.
        return None
    for field, family in (
        ("max_image_size", "idefics3"),
        ("temporal_patch_size", "qwen2_vl"),
        ("crop_size", "clip"),
    ):
        if processor.get(field) is not None:
            return family
    return "vit" if processor.size("size") else None
