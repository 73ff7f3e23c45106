"""Reads the settings of a Hugging Face processor, and knows the rule of each family of them."""

import math
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxrefit.core.errors import CorruptError, InputError, check_count
from jaxrefit.files.access import parse_object
from jaxrefit.multimodal.config import (
    BICUBIC,
    BILINEAR,
    CLIP_MEAN,
    CLIP_STD,
    HALF,
    LANCZOS,
    check_kind,
)
from jaxrefit.multimodal.decoding import expanded, named, opened

Fields = dict[str, Any]

_MAX_FILE_BYTES = 2**24  # A config.json with 21,843 class labels is under 2 MB.


class Settings:
    """Reads attributes and keys alike. A value that is None counts as absent."""

    def __init__(self, source: Any, defaults: Mapping[str, Any] | None = None) -> None:
        self.source, self.defaults = source, defaults

    def get(self, *names: str) -> Any:
        """The first that is set of dotted ``names``, in the source or else in the defaults."""
        return self._find(names)[1]

    def count(self, *names: str) -> int | None:
        name, value = self._find(names)
        return None if value is None else as_count(name, value)

    def flag(self, name: str, default: bool) -> bool:
        value = self.get(name)
        if value is not None:
            check_kind(name, value, bool)
        return default if value is None else value

    def size(self, *names: str) -> tuple[int, int] | None:
        """A height and a width, from one number, a pair, or fields with those names."""
        name, value = self._find(names)
        if value is None:
            return None
        if isinstance(value, list | tuple) and len(value) == 2:
            return as_count(name, value[0]), as_count(name, value[1])
        if isinstance(value, list | tuple | str | float) or hasattr(value, "__index__"):
            return as_count(name, value), as_count(name, value)
        height, width = _field(value, "height"), _field(value, "width")
        if height is None and width is None:
            return None
        if name in ("patch_size", "patch_dim"):
            height, width = height or width, width or height
        return as_count(f"{name}.height", height), as_count(f"{name}.width", width)

    def _find(self, names: tuple[str, ...]) -> tuple[str, Any]:
        for source in (self.source, self.defaults):
            for name in names:
                head, *rest = name.split(".")
                if source is self.defaults and _field(self.source, head) is not None:
                    continue  # A size of another form is not completed from the default one.
                value = _field(source, head)
                for part in rest:
                    value = _field(value, part)
                if value is not None:
                    return name, value
        return names[0], None


def _field(source: Any, name: str) -> Any:
    return source.get(name) if isinstance(source, Mapping) else getattr(source, name, None)


def as_count(name: str, value: Any, minimum: int = 1) -> int:
    """An integer, which a JSON writer may have spelled as 224.0."""
    is_whole = isinstance(value, float) and value.is_integer()
    return check_count(name, int(value) if is_whole else value, minimum)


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


def _read_fixed(processor: Settings) -> Fields:
    size = processor.size("size")
    if size is None:
        raise _unsupported(processor, "size", "a height and a width")
    if processor.flag("do_center_crop", False) and processor.size("crop_size") != size:
        raise _unsupported(processor, "crop_size", f"no crop after resizing to {size}")
    return {"resize_rule": "fixed", "img_h": size[0], "img_w": size[1]}


def _read_gemma3(processor: Settings) -> Fields:
    if processor.flag("do_pan_and_scan", False):
        raise _unsupported(processor, "do_pan_and_scan", "False")
    return _read_fixed(processor)


def _read_crop(processor: Settings) -> Fields:
    size, crop = processor.get("size"), processor.size("crop_size")
    if processor.get("size.height") is not None or isinstance(size, list | tuple):
        return _read_fixed(processor)
    if processor.flag("use_square_size", False):
        raise _unsupported(processor, "use_square_size", "a height and a width in size instead")
    is_number = isinstance(size, int | float)
    shortest = as_count("size", size) if is_number else processor.count("size.shortest_edge")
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
    "gemma3": Family(_read_gemma3, {**_HALVES, "size": 224, "resample": BILINEAR}),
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
