"""Preprocessing configs, from a Hugging Face processor and a generation config."""

import dataclasses
import math
import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxrefit.core.errors import InputError, check_choice, is_finite
from jaxrefit.multimodal.config import (
    ImageProcessingConfig,
    VideoProcessingConfig,
    check_kind,
    image_config_of,
    rule_of,
)
from jaxrefit.multimodal.decoding import expanded, named
from jaxrefit.multimodal.families import (
    FAMILIES,
    MAX_PATCHES,
    MIN_PATCHES,
    Fields,
    family_of,
    name_of,
    read_family,
    read_grid,
    read_settings,
)
from jaxrefit.multimodal.grids import for_request, merge_size, patch_grid
from jaxrefit.multimodal.settings import Settings, as_count
from jaxrefit.multimodal.video_settings import read_video_sizes

_IMAGE_FILE = "preprocessor_config.json"
_PROCESSOR_FILE = "processor_config.json"
_TOKENIZER_FILE = "tokenizer_config.json"
# A processor passes these on from its tokenizer's settings, which keep the keywords that it was
# once loaded with. They then win over the settings of both images and videos.
_KEYS_FROM_TOKENIZER = """
    cap_pixels_per_frame crop_size default_to_square do_center_crop do_image_splitting do_normalize
    do_pad do_pan_and_scan do_rescale do_resize image_mean image_std max_image_size max_pixels
    max_soft_tokens max_video_tokens merge_size min_pixels pad_size patch_size pooling_kernel_size
    resample rescale_factor size temporal_patch_size
""".split()  # noqa: SIM905
_SOURCES = {  # Where each required field is looked for, for the error that says it is missing.
    "patch_dim": "patch_size or patch_dim",
    MIN_PATCHES: "min_num_patches",
    MAX_PATCHES: "max_num_patches",
    "pixel_mean": "norm_mean or image_mean",
    "pixel_std": "norm_std or image_std",
    "spatial_merge_size": "the model's scale_factor",
}
# Where a processor's or a model's settings state how many tokens one image or tile takes.
_TOKEN_COUNT_KEYS = (
    "image_seq_length",
    "image_seq_len",
    "mm_tokens_per_image",
    "vision_soft_tokens_per_image",
    "num_query_tokens",
    "num_image_tokens",
    "vision_config.num_image_tokens",
    "perceiver_config.resampler_n_latents",
)
_GEMMA3_TOKENS = 256  # What transformers assumes where the files state no count.
_LLAVA_TOKENS = 576  # Transformers writes this default into a LLaVA config, whatever its encoder.

# An object, a dict, a JSON file, or a model's directory.
SettingsSource = str | os.PathLike[str] | Mapping[str, Any] | object


def build_image_preprocessing_config(
    image_processor: SettingsSource,
    *,
    dynamic_resolution: bool | None = None,
    vision_model_type: str | None = None,
    dynamic_resolution_model_length: int | None = None,
    dynamic_resolution_rounding_mode: str | None = None,
    dynamic_resolution_resize_mode: str | None = None,
    model_config: SettingsSource | None = None,
    family: str | None = None,
    patch_dim: int | None = None,
    spatial_merge_size: int | None = None,
    dynamic_resolution_min_patches: int | None = None,
    dynamic_resolution_max_patches: int | None = None,
    pixel_mean: float | Sequence[float] | None = None,
    pixel_std: float | Sequence[float] | None = None,
) -> ImageProcessingConfig:
    """The config that gives a Hugging Face processor's pixels and token counts.

    ``image_processor`` is an object, a dict, a ``preprocessor_config.json`` or a model's
    directory. Most leave the patch size to ``model_config``: an object, a dict or a
    ``config.json``, by default the directory's. ``family`` names the rule for a class that is not
    known: ``"vit"``, ``"siglip"``, ``"gemma3"``, ``"gemma4"``, ``"clip"``, ``"idefics3"``,
    ``"qwen2_vl"``, or ``"grid"`` for ``patch_grid``. Every other keyword that is not None overrides
    the field of its name. If the settings state how many tokens an image takes, another count is an
    error, or a warning if it follows from your own ``spatial_merge_size``. A directory or a whole
    processor also supplies the video processor's rule for the size of frames.

    >>> config = build_image_preprocessing_config(
    ...     {"image_processor_type": "Gemma3ImageProcessor", "size": 896, "image_seq_length": 256},
    ...     model_config={"vision_config": {"patch_size": 14}},
    ... )
    >>> config.spatial_merge_size, config.num_img_embeddings_per_tile
    (4, 256)
    """
    given = {
        "dynamic_resolution": dynamic_resolution,
        "vision_model_type": vision_model_type,
        "dynamic_resolution_model_length": dynamic_resolution_model_length,
        "dynamic_resolution_rounding_mode": dynamic_resolution_rounding_mode,
        "dynamic_resolution_resize_mode": dynamic_resolution_resize_mode,
        "patch_dim": patch_dim,
        "spatial_merge_size": spatial_merge_size,
        MIN_PATCHES: dynamic_resolution_min_patches,
        MAX_PATCHES: dynamic_resolution_max_patches,
        "pixel_mean": pixel_mean,
        "pixel_std": pixel_std,
    }
    overrides = {field: value for field, value in given.items() if value is not None}
    processor, model, others = _read(image_processor, model_config)
    with named(name_of(processor), image_processor):
        stated = _stated_token_counts(processor, *others, model)
        if family is not None:
            check_choice("family", family, [*FAMILIES, "grid"])
        elif processor.get("min_num_patches", "max_num_patches") is None:
            family = family_of(processor, model)
        if family in FAMILIES:
            passed_on = _tokenizer_settings(image_processor, others)
            processor = Settings(processor.source, FAMILIES[family].defaults, passed_on)
            fields = read_family(family, processor, model)
            directory = _directory_of(image_processor)
            fields["video_sizes"] = read_video_sizes(family, processor, model, others, directory)
        else:
            fields = read_grid(processor, model, is_chosen=family == "grid")
        limits = {
            key: overrides.pop(key)
            for key in (MIN_PATCHES, MAX_PATCHES)
            if family in FAMILIES and key in overrides
        }
        fields |= overrides
        _check_complete(fields, family)
        merge = as_count("spatial_merge_size", fields["spatial_merge_size"])
        config = image_config_of(ImageProcessingConfig(**fields, pixel_shuffle=merge > 1))
        if family == "gemma3" and spatial_merge_size is None:  # It pools down to its token count.
            merge = _merge_size_for(config, stated[0][1] if stated else _GEMMA3_TOKENS) or merge
            config = dataclasses.replace(config, spatial_merge_size=merge, pixel_shuffle=merge > 1)
        config = _finished(_with_limits(config, limits))
        if family == "gemma4":  # Its files state the most tokens that an image can take.
            return config
        stated += _llava_token_counts(config, others)
        _check_token_counts(config, stated, model, is_overridden=spatial_merge_size is not None)
        return config


def _read(
    image_processor: SettingsSource, model_config: SettingsSource | None
) -> tuple[Settings, Settings, list[Settings]]:
    """The settings of the image processor, of the model, and of any processor around the first."""
    if image_processor is None:  # It would read as a file that leaves every setting out.
        raise InputError("image_processor: expected a processor, a dict or a path, found None.")
    processor = read_settings("image_processor", image_processor, _IMAGE_FILE, _PROCESSOR_FILE)
    others = []
    if isinstance(image_processor, str | os.PathLike):
        directory = expanded(image_processor)
        if model_config is None and (directory / "config.json").is_file():
            model_config = directory
        if (directory / _PROCESSOR_FILE).is_file():
            others.append(read_settings("image_processor", directory, _PROCESSOR_FILE))
    # A whole processor holds the image processor. Transformers prefers that to a file of its own.
    if not others and processor.get("image_processor") is not None:
        others.append(processor)
    for whole in (*others, processor):
        if whole.get("image_processor") is not None:
            processor = Settings(whole.get("image_processor"))
            break
    return processor, read_settings("model_config", model_config, "config.json"), others


def _tokenizer_settings(source: SettingsSource, others: list[Settings]) -> Fields:
    tokenizer = Settings(others[0].get("tokenizer.init_kwargs") if others else None)
    if isinstance(source, str | os.PathLike) and (expanded(source) / _TOKENIZER_FILE).is_file():
        tokenizer = read_settings("image_processor", source, _TOKENIZER_FILE)
    return {key: tokenizer.get(key) for key in _KEYS_FROM_TOKENIZER}


def _directory_of(source: SettingsSource) -> Path | None:
    """The model's directory, if the source is that or one of the files that transformers saves."""
    if not isinstance(source, str | os.PathLike):
        return None
    path = expanded(source)
    if path.is_dir():
        return path
    return path.parent if path.name in (_IMAGE_FILE, _PROCESSOR_FILE) else None


def _llava_token_counts(
    config: ImageProcessingConfig, processors: list[Settings]
) -> list[tuple[str, int]]:
    """LLaVA's processor adds the encoder's class token, and by default drops one token again."""
    counts = []
    for processor in processors:
        added = processor.get("num_additional_image_tokens")
        if added is None:
            continue
        added = as_count("num_additional_image_tokens", added, 0)
        dropped = int(processor.get("vision_feature_select_strategy") == "default")
        if added != dropped:
            tokens = config.num_img_embeddings_per_tile + added - dropped
            counts.append(("num_additional_image_tokens", tokens))
    return counts


def _stated_token_counts(*sources: Settings) -> list[tuple[str, int]]:
    found = [(key, source.get(key)) for source in sources for key in _TOKEN_COUNT_KEYS]
    return [(key, int(count)) for key, count in found if is_finite(count) and count >= 1]


def _merge_size_for(config: ImageProcessingConfig, tokens: int) -> int | None:
    """The merge size that gives an image or tile of a fixed size this many tokens, if one does."""
    rows, cols = ((side or 0) // config.patch_dim for side in (config.img_h, config.img_w))
    merge = math.isqrt(rows * cols // tokens)
    fits = merge and rows % merge == cols % merge == 0 and rows * cols == tokens * merge**2
    return merge if fits else None


def _check_token_counts(
    config: ImageProcessingConfig,
    stated: list[tuple[str, int]],
    model: Settings,
    *,
    is_overridden: bool,
) -> None:
    tokens = config.num_img_embeddings_per_tile  # It is 0 if the count depends on the image.
    is_llava = str(model.get("model_type")).startswith(("llava", "vipllava"))
    for key, count in dict.fromkeys(stated):
        if count == tokens:
            continue
        problem = (
            f"{key}: expected the {count} tokens that it states for an image or tile, found that "
            f"these settings give {tokens or 'a count that depends on the image'}."
        )
        if is_overridden or (is_llava and (key, count) == ("image_seq_length", _LLAVA_TOKENS)):
            warnings.warn(problem, stacklevel=3)
        elif merge := _merge_size_for(config, count):
            raise InputError(
                f"{problem} If the model pools patches, pass spatial_merge_size={merge}."
            )
        else:
            raise InputError(
                f"{problem} No merge of square blocks of patches gives {count}. If you need only "
                f"the pixels, pass spatial_merge_size={config.spatial_merge_size}, and give "
                "expand_placeholders the stated count in place of num_tokens."
            )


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
    limits = {key: as_count(key, value) for key, value in limits.items()}
    if not limits or rule_of(config) == "grid":
        return dataclasses.replace(config, **limits)
    if config.resize_rule not in ("area", "fill"):
        raise InputError(
            f"{next(iter(limits))}: expected no limit on patches, since the processor has one size "
            "of image or tile. To resize by patch_grid instead, build with family='grid'."
        )
    if config.resize_rule == "fill" and MIN_PATCHES in limits:
        raise InputError(
            f"{MIN_PATCHES}: expected no minimum, since every image fills the maximum."
        )
    assert config.max_area
    area = config.patch_dim**2
    most = limits[MAX_PATCHES] * area if MAX_PATCHES in limits else config.max_area
    least = limits[MIN_PATCHES] * area if MIN_PATCHES in limits else min(config.min_area or 0, most)
    if not max(least, merge_size(config) ** 2 * area) <= most:
        raise InputError(
            f"{MAX_PATCHES}: expected at least the minimum and one token, found {limits}."
        )
    video = config.video_sizes
    if video is not None and MAX_PATCHES in limits:
        video = dataclasses.replace(video, max_frame_area=most)
    limited = dataclasses.replace(config, min_area=least or None, max_area=most, video_sizes=video)
    return _finished(limited)


def _finished(config: ImageProcessingConfig) -> ImageProcessingConfig:
    """Fills in the fields that follow from a family's rule, and refuses what no image could use."""
    if config.resize_rule == "grid":
        patch_grid(1, 1, for_request(config, 1))
        return config
    derived: Fields
    if config.max_area:
        area = config.patch_dim**2
        derived = {
            MIN_PATCHES: (config.min_area or 0) // area,
            MAX_PATCHES: config.max_area // area,
        }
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
        derived = {
            MIN_PATCHES: patches,
            MAX_PATCHES: patches,
            "num_img_embeddings_per_tile": tokens,
        }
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

    >>> image = build_image_preprocessing_config({"image_processor_type": "Qwen2VLImageProcessor"})
    >>> video = build_video_preprocessing_config(image, {"video_num_frames": 8})
    >>> video.num_frames, video.temporal_patch_size
    (8, 2)
    """
    check_kind("generation_config", generation_config, Mapping)
    generation = Settings(generation_config)
    if image_config is None or (num_frames := generation.count("video_num_frames")) is None:
        return None
    check_kind("image_config", image_config, ImageProcessingConfig)
    if (target := generation.count("video_target_num_patches")) is not None:
        with named("video_target_num_patches"):
            image_config = _with_limits(image_config_of(image_config), {MAX_PATCHES: target})
        if image_config.video_sizes is not None:  # The target replaces the processor's own budget.
            sizes = dataclasses.replace(
                image_config.video_sizes, max_area=sys.maxsize, max_video_tokens=None
            )
            image_config = dataclasses.replace(image_config, video_sizes=sizes)
    group = generation.count("video_temporal_patch_size") or image_config.temporal_patch_size
    return VideoProcessingConfig(
        image_config,
        num_frames=num_frames,
        temporal_patch_size=group,
        frame_manifest_magic=frame_manifest_magic,
        video_maintain_aspect_ratio=generation.flag("video_maintain_aspect_ratio", True),
    )
