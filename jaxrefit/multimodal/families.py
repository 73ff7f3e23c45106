"""The Hugging Face processors that have a resize rule of their own."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxrefit.core.errors import InputError
from jaxrefit.multimodal.config import BICUBIC, BILINEAR, CLIP_MEAN, CLIP_STD, HALF, LANCZOS
from jaxrefit.multimodal.settings import Settings, whole

Fields = dict[str, Any]


class Family(NamedTuple):
    """``defaults`` is what transformers assumes where a file is silent."""

    read: Callable[[Settings], Fields]
    defaults: Fields


def _read_fixed(processor: Settings) -> Fields:
    size = processor.size("size")
    if size is None:
        raise _unsupported(processor, "size", "a height and a width")
    if processor.flag("do_center_crop", False) and processor.size("crop_size") != size:
        raise _unsupported(processor, "crop_size", f"no crop after resizing to {size}")
    return {"resize_rule": "fixed", "img_h": size[0], "img_w": size[1]}


def _read_crop(processor: Settings) -> Fields:
    size, crop = processor.get("size"), processor.size("crop_size")
    if processor.get("size.height") is not None or isinstance(size, list | tuple):
        return _read_fixed(processor)
    if processor.flag("use_square_size", False):
        raise _unsupported(processor, "use_square_size", "a height and a width in size instead")
    is_number = isinstance(size, int | float)
    shortest = whole("size", size) if is_number else processor.count("size.shortest_edge")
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


def _unsupported(processor: Settings, name: str, expected: str) -> InputError:
    return InputError(f"{name}: expected {expected}, found {processor.get(name)!r}.")


_HALVES = {"image_mean": HALF, "image_std": HALF}
_CLIP = {"image_mean": CLIP_MEAN, "image_std": CLIP_STD, "resample": BICUBIC}

FAMILIES = {
    "vit": Family(_read_fixed, {**_HALVES, "size": 224, "resample": BILINEAR}),
    "siglip": Family(_read_fixed, {**_HALVES, "size": 224, "resample": BICUBIC}),
    "clip": Family(_read_crop, {**_CLIP, "size": 224, "crop_size": 224, "do_center_crop": True}),
    "idefics3": Family(
        _read_tiles,
        {
            **_HALVES,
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
