"""Preprocessing configs, from a Hugging Face processor and a generation config."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from jaxrefit.core.errors import InputError, check_choice, is_finite
from jaxrefit.multimodal.config import (
    ImageProcessingConfig,
    VideoProcessingConfig,
    check_kind,
    image_config_of,
    rule_of,
)
from jaxrefit.multimodal.families import FAMILIES, Fields, family_of, name_of
from jaxrefit.multimodal.grid import for_request, merge_size, patch_grid
from jaxrefit.multimodal.settings import Settings, read_settings, whole
from jaxrefit.multimodal.sources import expanded, named

_MIN, _MAX = "dynamic_resolution_min_patches", "dynamic_resolution_max_patches"
_SOURCES = {  # Where each required field is looked for, for the error that says it is missing.
    "patch_dim": "patch_size or patch_dim",
    _MIN: "min_num_patches",
    _MAX: "max_num_patches",
    "pixel_mean": "norm_mean or image_mean",
    "pixel_std": "norm_std or image_std",
    "spatial_merge_size": "the model's scale_factor",
}


def build_image_preprocessing_config(
    image_processor: Any,
    *,
    dynamic_resolution: bool | None = None,
    vision_model_type: str | None = None,
    dynamic_resolution_model_length: int | None = None,
    dynamic_resolution_rounding_mode: str | None = None,
    dynamic_resolution_resize_mode: str | None = None,
    model_config: Any = None,
    family: str | None = None,
    patch_dim: int | None = None,
    spatial_merge_size: int | None = None,
    dynamic_resolution_min_patches: int | None = None,
    dynamic_resolution_max_patches: int | None = None,
    pixel_mean: Any = None,
    pixel_std: Any = None,
) -> ImageProcessingConfig:
    """The config that gives a Hugging Face processor's pixels and token counts.

    ``image_processor`` is an object, a dict, a ``preprocessor_config.json`` or a model's
    directory. Most leave the patch size to ``model_config``: an object, a dict or a
    ``config.json``, by default the directory's. ``family`` names the rule for a class that is not
    known: ``"vit"``, ``"siglip"``, ``"clip"``, ``"idefics3"``, ``"qwen2_vl"``, or ``"grid"`` for
    ``patch_grid``. Every other keyword that is not None overrides the field of its name.
    """
    given = {
        "dynamic_resolution": dynamic_resolution,
        "vision_model_type": vision_model_type,
        "dynamic_resolution_model_length": dynamic_resolution_model_length,
        "dynamic_resolution_rounding_mode": dynamic_resolution_rounding_mode,
        "dynamic_resolution_resize_mode": dynamic_resolution_resize_mode,
        "patch_dim": patch_dim,
        "spatial_merge_size": spatial_merge_size,
        _MIN: dynamic_resolution_min_patches,
        _MAX: dynamic_resolution_max_patches,
        "pixel_mean": pixel_mean,
        "pixel_std": pixel_std,
    }
    overrides = {field: value for field, value in given.items() if value is not None}
    processor, model = _read(image_processor, model_config)
    with named(name_of(processor), image_processor):
        if family is not None:
            check_choice("family", family, [*FAMILIES, "grid"])
        elif processor.get("min_num_patches", "max_num_patches") is None:
            family = family_of(processor, model)
        if family in FAMILIES:
            processor = Settings(processor.source, FAMILIES[family].defaults)
            fields = _shared_fields(processor, model) | _family_fields(family, processor, model)
        else:
            fields = _shared_fields(processor, model) | _grid_fields(processor)
        limits = {
            key: overrides.pop(key)
            for key in (_MIN, _MAX)
            if family in FAMILIES and key in overrides
        }
        fields |= overrides
        _check_complete(fields, family)
        merge = whole("spatial_merge_size", fields["spatial_merge_size"])
        config = ImageProcessingConfig(**fields, pixel_shuffle=merge > 1)
        return _finished(_with_limits(image_config_of(config), limits))


def _read(image_processor: Any, model_config: Any) -> tuple[Settings, Settings]:
    if image_processor is None:  # It would read as a file that leaves every setting out.
        raise InputError("image_processor: expected a processor, a dict or a path, found None.")
    files = "preprocessor_config.json", "processor_config.json"
    processor = read_settings("image_processor", image_processor, *files)
    if processor.get("image_processor") is not None:  # A whole processor, with its tokenizer.
        processor = Settings(processor.get("image_processor"))
    if model_config is None and isinstance(image_processor, str | os.PathLike):
        beside = expanded(image_processor) / "config.json"
        model_config = beside if beside.is_file() else None
    return processor, read_settings("model_config", model_config, "config.json")


def _shared_fields(processor: Settings, model: Settings) -> Fields:
    patch = processor.size("patch_size", "patch_dim")
    patch = patch or model.size("patch_size", "vision_config.patch_size")
    merge = processor.count("merge_size", "spatial_merge_size") or 1
    if (ratio := processor.get("downsample_ratio")) is not None:
        if not is_finite(ratio) or not 1e-3 <= ratio <= 1:
            raise InputError(f"downsample_ratio: expected 0.001 to 1, found {ratio!r}.")
        merge = round(1 / ratio)
    return {
        "patch_dim": patch and patch[0],
        "spatial_merge_size": merge,
        "pixel_mean": processor.get("norm_mean", "image_mean"),
        "pixel_std": processor.get("norm_std", "image_std"),
    }


def _grid_fields(processor: Settings) -> Fields:
    least, most = processor.get("min_num_patches"), processor.get("max_num_patches")
    return {
        _MIN: None if least is None else whole("min_num_patches", least, 0),
        _MAX: None if most is None else whole("max_num_patches", most, -1),  # Below 1: no cap.
        "dynamic_resolution_model_length": processor.count("max_model_len"),
    }


def _family_fields(family: str, processor: Settings, model: Settings) -> Fields:
    if not processor.flag("do_resize", True):
        raise InputError("do_resize: expected True, found False. Give patchify the pixels instead.")
    fields = FAMILIES[family].read(processor)
    fields |= {"resample": whole("resample", processor.get("resample"), 0), "alpha": "white"}
    if not processor.flag("do_rescale", True):
        fields["rescale_factor"] = 1.0
    elif processor.get("rescale_factor") is not None:
        fields["rescale_factor"] = processor.get("rescale_factor")
    if not processor.flag("do_normalize", True):
        fields |= {"pixel_mean": 0.0, "pixel_std": 1.0}
    if family == "idefics3":
        fields["spatial_merge_size"] = model.count("scale_factor")
    return fields


def _check_complete(fields: Fields, family: str | None) -> None:
    missing = [field for field in _SOURCES if field in fields and fields[field] is None]
    if not missing:
        return
    advice = ""
    if "patch_dim" in missing or "spatial_merge_size" in missing:
        advice += " model_config= supplies a model's patch_size and scale_factor."
    if family is None:
        advice += f" If it resizes as one of {list(FAMILIES)} does, say which with family=."
    found = "; ".join(f"no {_SOURCES[field]} (pass {field}=)" for field in missing)
    raise InputError(f"expected all that preprocessing needs, found {found}.{advice}")


def _with_limits(config: ImageProcessingConfig, limits: Fields) -> ImageProcessingConfig:
    """``config`` with other limits on the number of patches, under whichever rule it has."""
    limits = {key: whole(key, value) for key, value in limits.items()}
    if not limits or rule_of(config) == "grid":
        return dataclasses.replace(config, **limits)
    if config.resize_rule != "area":
        raise InputError(
            f"{next(iter(limits))}: expected no limit on patches, since the processor has one size "
            "of image or tile. To resize by patch_grid instead, build with family='grid'."
        )
    assert config.min_area and config.max_area
    area = config.patch_dim**2
    most = limits[_MAX] * area if _MAX in limits else config.max_area
    least = limits[_MIN] * area if _MIN in limits else min(config.min_area, most)
    if not max(least, merge_size(config) ** 2 * area) <= most:
        raise InputError(f"{_MAX}: expected at least the minimum and one token, found {limits}.")
    return _finished(dataclasses.replace(config, min_area=least, max_area=most))


def _finished(config: ImageProcessingConfig) -> ImageProcessingConfig:
    """Fills in the fields that follow from a family's rule, and refuses what no image could use."""
    if config.resize_rule == "grid":
        patch_grid(1, 1, for_request(config, 1))
        return config
    derived: Fields
    if config.min_area and config.max_area:
        least, most = (area // config.patch_dim**2 for area in (config.min_area, config.max_area))
        derived = {_MIN: least, _MAX: most}
    else:
        assert config.img_h and config.img_w
        rows, cols = config.img_h // config.patch_dim, config.img_w // config.patch_dim
        merge, patches = merge_size(config), rows * cols
        if not patches or rows % merge or cols % merge:
            raise InputError(
                f"expected an image of whole tokens, each {merge} x {merge} patches of "
                f"{config.patch_dim} pixels, found {config.img_h} x {config.img_w}. "
                "Check that the model config belongs to this processor."
            )
        tokens = patches // merge**2
        derived = {_MIN: patches, _MAX: patches, "num_img_embeddings_per_tile": tokens}
    return dataclasses.replace(config, **derived)


def build_video_preprocessing_config(
    image_config: ImageProcessingConfig | None,
    generation_config: Mapping[str, Any],
    *,
    frame_manifest_magic: bytes | None = None,
) -> VideoProcessingConfig | None:
    """The video config, or None without an ``image_config`` or a ``video_num_frames``.

    It also reads ``video_temporal_patch_size``, ``video_maintain_aspect_ratio`` and
    ``video_target_num_patches``, the budget of one frame, from ``generation_config``.
    ``frame_manifest_magic`` is as in ``VideoProcessingConfig``.
    """
    check_kind("generation_config", generation_config, Mapping)
    generation = Settings(generation_config)
    if image_config is None or (num_frames := generation.count("video_num_frames")) is None:
        return None
    check_kind("image_config", image_config, ImageProcessingConfig)
    if (target := generation.count("video_target_num_patches")) is not None:
        with named("video_target_num_patches"):
            image_config = _with_limits(image_config_of(image_config), {_MAX: target})
    group = generation.count("video_temporal_patch_size") or image_config.temporal_patch_size
    return VideoProcessingConfig(
        image_config,
        num_frames=num_frames,
        temporal_patch_size=group,
        frame_manifest_magic=frame_manifest_magic,
        video_maintain_aspect_ratio=generation.flag("video_maintain_aspect_ratio", True),
    )
