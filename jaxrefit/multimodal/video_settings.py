"""Reads the settings of a model's video processor, which sizes frames by a rule of its own."""

import os
from pathlib import Path

from jaxrefit.core.errors import InputError, RefitError
from jaxrefit.multimodal.config import VideoSizes, channel_values
from jaxrefit.multimodal.families import FAMILIES, HALVES, Fields, read_family, read_settings
from jaxrefit.multimodal.settings import Settings

_VIDEO_FILE = "video_preprocessor_config.json"
_RULE_OF_CLASS = {
    "Qwen2VLVideoProcessor": "qwen2_vl",
    "Qwen3VLVideoProcessor": "qwen3_vl",
    "Gemma4VideoProcessor": "gemma4",
}
_FAMILY_OF_RULE = {"qwen2_vl": "qwen2_vl", "qwen3_vl": "qwen2_vl", "gemma4": "gemma4"}
# What transformers assumes for video where a file is silent, and assumes otherwise for images.
_DEFAULTS: dict[str, Fields] = {
    "qwen2_vl": {
        "size": {"shortest_edge": 128 * 28**2, "longest_edge": 768 * 28**2},
        "max_video_tokens": 128_000,
    },
    "qwen3_vl": {
        **HALVES,
        "size": {"shortest_edge": 128 * 32**2, "longest_edge": 768 * 32**2},
        "patch_size": 16,
        "max_video_tokens": 768,
    },
    "gemma4": {"max_soft_tokens": 70, "do_normalize": True},
}
# One config cuts and normalizes both images and frames, so the two must agree on these.
_SHARED_SETTINGS = {
    "patch_dim": "patch_size",
    "spatial_merge_size": "merge_size or pooling_kernel_size",
    "temporal_patch_size": "temporal_patch_size",
    "resample": "resample",
    "rescale_factor": "rescale_factor",
    "pixel_mean": "image_mean",
    "pixel_std": "image_std",
}


def read_video_sizes(
    family: str, image: Settings, model: Settings, around: list[Settings], directory: Path | None
) -> VideoSizes | None:
    """How the model sizes frames, or None if it sizes them as images.

    ``around`` has the settings of the processor that holds ``image``. A fault is recorded and not
    raised, since it must not stop a user who has only images.
    """
    try:
        return _read_sizes(family, image, model, around, directory)
    except RefitError as error:
        return VideoSizes(refusal=str(error))


def _read_sizes(
    family: str, image: Settings, model: Settings, around: list[Settings], directory: Path | None
) -> VideoSizes | None:
    likely_rule = "qwen3_vl" if _may_be_qwen3(family, image, model, around) else family
    video = _find_settings(image, around, directory)
    if video is None:
        if likely_rule in ("qwen3_vl", "gemma4"):
            raise InputError(
                "expected the video processor's settings, since this model may size frames by a "
                "rule of its own, found none. Build the image config from a directory that has "
                f"{_VIDEO_FILE} or processor_config.json, or from the whole processor."
            )
        is_loaded_whole = directory is not None or _is_omni(image, model, around)
        if likely_rule != "qwen2_vl" or not is_loaded_whole:
            return None
        video = image  # Transformers then reads the same file, with the defaults for video.

    name = _class_of(video)
    rule = likely_rule if name is None else _RULE_OF_CLASS.get(name)
    if rule is None or _FAMILY_OF_RULE.get(rule) != family:
        raise InputError(
            f"expected one of {list(_RULE_OF_CLASS)} beside its own image processor, found "
            f"{name or 'a video processor with no class'} beside the family {family!r}. Resize "
            "the frames with transformers and give them to patchify."
        )
    video = Settings(video.source, FAMILIES[family].defaults | _DEFAULTS[rule], image.overrides)
    of_video = read_family(family, video, model)
    of_images = read_family(family, image, model)
    _check_shared(of_video, of_images)

    least = of_video.get("min_area", 0)
    most = of_video["max_area"]
    if rule == "qwen3_vl":  # Its processor reads size alone, and not min_pixels or max_pixels.
        least = video.count("size.shortest_edge")
        most = video.count("size.longest_edge")
        if least is None or most is None:
            raise InputError(
                f"size: expected a shortest_edge and a longest_edge, found {video.get('size')!r}."
            )
    if _is_omni(image, model, around):  # Their processors replace the size that the files state.
        token_area = (of_video["patch_dim"] * of_video["spatial_merge_size"]) ** 2
        least = 128 * token_area
        most = 768 * token_area
    is_capped = video.flag("cap_pixels_per_frame", False)
    tokens = video.count("max_video_tokens") if is_capped else None
    sizes = VideoSizes(rule=rule, min_area=least, max_area=most, max_video_tokens=tokens)
    as_images = VideoSizes(min_area=of_images.get("min_area", 0), max_area=of_images["max_area"])
    return None if sizes == as_images else sizes


def _find_settings(
    image: Settings, around: list[Settings], directory: Path | None
) -> Settings | None:
    """Looks in the order that transformers does."""
    for processor in around:
        if processor.get("video_processor") is not None:
            return Settings(processor.get("video_processor"))
    if directory is not None and os.path.lexists(directory / _VIDEO_FILE):
        return read_settings("video settings", directory / _VIDEO_FILE, _VIDEO_FILE)
    return image if _class_of(image) is not None else None


def _class_of(video: Settings) -> str | None:
    own = type(video.source).__name__
    stated = own if "VideoProcessor" in own else video.get("video_processor_type")
    return None if stated is None else str(stated)


def _may_be_qwen3(family: str, image: Settings, model: Settings, around: list[Settings]) -> bool:
    """Qwen3-VL and Qwen3.5 have Qwen2-VL's image processor, so its class does not tell them."""
    if family != "qwen2_vl":
        return False
    model_type = model.get("model_type")
    if str(model_type).startswith(("qwen3_vl", "qwen3_5")):
        return True
    processor_class = _processor_class(image, around)
    if processor_class is not None:
        return processor_class == "Qwen3VLProcessor"
    return model_type is None and image.size("patch_size") == (16, 16)


def _is_omni(image: Settings, model: Settings, around: list[Settings]) -> bool:
    if model.get("model_type") in ("qwen2_5_omni", "qwen3_omni_moe"):
        return True
    return _processor_class(image, around) in ("Qwen2_5OmniProcessor", "Qwen3OmniMoeProcessor")


def _processor_class(image: Settings, around: list[Settings]) -> str | None:
    """The class of the whole processor, which also has the tokenizer."""
    for processor in around:
        own = type(processor.source).__name__
        name = own if own.endswith("Processor") else processor.get("processor_class")
        if name is not None:
            return name
    return image.get("processor_class")


def _check_shared(of_video: Fields, of_images: Fields) -> None:
    for field, setting in _SHARED_SETTINGS.items():
        expected = of_images.get(field)
        found = of_video.get(field)
        if field in ("pixel_mean", "pixel_std"):
            expected = channel_values(setting, expected)
            found = channel_values(setting, found)
        if found != expected:
            raise InputError(
                f"{setting}: expected the image processor's {expected!r}, found {found!r}. For "
                "videos, build a second config from the video processor alone, with family=."
            )
