"""How images and videos become patches."""

import sys
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any

from jaxrefit.core.errors import InputError, check_choice, check_count, check_flag, is_finite, shown

Size = tuple[int, int]  # Height, width.

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)
HALF = (0.5, 0.5, 0.5)
BILINEAR, BICUBIC, LANCZOS = 2, 3, 1  # Pillow's numbers, which processor configs use too.
MAX_COUNT = 2**31 - 1  # A batch holds sizes and token ids as int32.
ROUNDING_MODES = ("ceil", "round_plus_half")

_FIELDS_OF_RULE = {
    "grid": (),
    "fixed": ("img_h", "img_w"),
    "crop": ("img_h", "img_w", "shortest_edge"),
    "tiles": ("img_h", "img_w", "longest_edge"),
    "area": ("min_area", "max_area"),
    "fill": ("max_area",),
}


@dataclass(frozen=True, kw_only=True)
class VideoSizes:
    """How a model's video processor sizes frames. Areas are in pixels."""

    rule: str = "qwen2_vl"
    """The processor's family: ``"qwen2_vl"``, ``"qwen3_vl"`` or ``"gemma4"``."""
    min_area: int = 0
    """The least area of a frame or, for ``"qwen3_vl"``, of all of a video's frames together."""
    max_area: int = sys.maxsize
    """The largest, in the same way."""
    max_video_tokens: int | None = None
    """Transformers' setting of this name, if ``cap_pixels_per_frame`` turns it on."""
    max_frame_area: int = sys.maxsize
    """The user's own limit on a frame."""
    refusal: str | None = None
    """Why the processor's settings cannot be followed. Resizing a video then raises it."""


@dataclass(frozen=True)
class ImageProcessingConfig:
    """Megatron-Core's fields, then those that describe a Hugging Face processor.

    ``resize_rule`` chooses the size, and the fields that are read:

    - ``"grid"``: ``patch_grid``, within the ``dynamic_resolution_*`` limits.
    - ``"fixed"``: ``img_h`` by ``img_w``.
    - ``"crop"``: the short side goes to ``shortest_edge``; keep the centre ``img_h`` by ``img_w``.
    - ``"tiles"``: the long side goes to ``longest_edge``, and the image is stretched to whole tiles
      of ``img_h`` by ``img_w``; without ``use_tiling``, to one tile.
    - ``"area"``: whole merge blocks, between ``min_area`` and ``max_area`` pixels. Patches are
      ordered by block, and each holds ``temporal_patch_size`` frames.
    - ``"fill"``: scale up or down to as many whole merge blocks as ``max_area`` pixels hold.
      Patches are flattened with the channel last.

    Attributes:
        patch_dim: The side of a patch, in pixels.
        dynamic_resolution: Video needs it. Without it, ``img_h`` and ``img_w`` make the grid rule a
            fixed size.
        use_tiling: Splits an image into tiles, under the ``"tiles"`` rule alone.
        pixel_shuffle: Makes the merge size at least 2.
        spatial_merge_size: The side, in patches, of the block that becomes one token.
        dynamic_resolution_min_patches: A smaller image is scaled up.
        dynamic_resolution_max_patches: A larger image is scaled down.
        dynamic_resolution_model_length: If set, an image's budget follows from this many tokens, up
            to the maximum if that is positive.
        dynamic_resolution_rounding_mode: How a side becomes patches: ``"ceil"`` or
            ``"round_plus_half"``.
        dynamic_resolution_resize_mode: ``"pil"``, or ``"torch_bicubic_antialias"`` for bicubic in
            float32.
        vision_model_type: Chooses the mean and deviation that are left out: 0.5 for ``"qwen-vl"``
            and ``"kimi-vit"``, and else CLIP's.
        pixel_mean: One number or three, subtracted after ``rescale_factor``.
        pixel_std: One number or three, divided by after that.
        max_num_tiles: For Megatron-Core's code. Nothing here reads it.
        use_thumbnail: Nothing here reads it: a split image is always followed by the whole one.
        num_img_embeddings_per_tile: The tokens of one image or tile, for Megatron-Core's code.
        resample: A Pillow filter's number. The default is bicubic.
        rescale_factor: Multiplies the grey levels.
        alpha: ``"drop"``, or ``"white"`` to lay a transparent image over white.
        video_sizes: The rule of the model's video processor, which
            ``build_image_preprocessing_config`` reads. With None, frames are sized as images.
    """

    patch_dim: int
    _: KW_ONLY
    dynamic_resolution: bool = False
    use_tiling: bool = False
    pixel_shuffle: bool = False
    spatial_merge_size: int = 1
    dynamic_resolution_min_patches: int = 1
    dynamic_resolution_max_patches: int = 128
    dynamic_resolution_model_length: int | None = None
    dynamic_resolution_rounding_mode: str = "ceil"
    dynamic_resolution_resize_mode: str = "pil"
    vision_model_type: str = "radio"
    pixel_mean: tuple[float, ...] | None = None
    pixel_std: tuple[float, ...] | None = None
    img_h: int | None = None
    img_w: int | None = None
    max_num_tiles: int = 1
    use_thumbnail: bool = False
    num_img_embeddings_per_tile: int = 0

    resize_rule: str = "grid"
    shortest_edge: int | None = None
    longest_edge: int | None = None
    min_area: int | None = None
    max_area: int | None = None
    temporal_patch_size: int = 1
    resample: int = BICUBIC
    rescale_factor: float = 1 / 255
    alpha: str = "drop"
    video_sizes: VideoSizes | None = None

    def __post_init__(self) -> None:
        for name in ("pixel_mean", "pixel_std"):  # Tuples keep the config hashable.
            if getattr(self, name) is not None:
                object.__setattr__(self, name, channel_values(name, getattr(self, name)))


@dataclass(frozen=True)
class VideoProcessingConfig:
    """Which frames of a video are taken, and how they become patches.

    Attributes:
        image_config: For each frame. It needs ``dynamic_resolution``, and no tiling.
        num_frames: At most this many are sampled, in even steps.
        temporal_patch_size: This many frames in a row share their tokens.
        frame_manifest_magic: Bytes that start with this are a JSON list of frames, and not a video.
        video_maintain_aspect_ratio: Under the grid rule, False gives a square grid.
    """

    image_config: ImageProcessingConfig
    _: KW_ONLY
    num_frames: int = 8
    temporal_patch_size: int = 1
    frame_manifest_magic: bytes | None = None
    video_maintain_aspect_ratio: bool = True

    def __post_init__(self) -> None:
        check_kind("image_config", self.image_config, ImageProcessingConfig)
        check_count("num_frames", self.num_frames, 1)
        check_count("temporal_patch_size", self.temporal_patch_size, 1, MAX_COUNT)
        check_flag("video_maintain_aspect_ratio", self.video_maintain_aspect_ratio)
        if self.frame_manifest_magic is not None:
            check_kind("frame_manifest_magic", self.frame_manifest_magic, bytes)
        fused = check_count("temporal_patch_size", self.image_config.temporal_patch_size, 1)
        if fused not in (1, self.temporal_patch_size):
            raise InputError(
                f"temporal_patch_size: expected {fused}, the frames in one patch of this image "
                f"config, found {self.temporal_patch_size}."
            )


Config = ImageProcessingConfig | VideoProcessingConfig


def image_config_of(config: Config) -> ImageProcessingConfig:
    """The image half of either kind of config, checked."""
    image = config.image_config if isinstance(config, VideoProcessingConfig) else config
    check_kind("config", image, ImageProcessingConfig)
    check_choice("resize_rule", image.resize_rule, _FIELDS_OF_RULE)
    check_choice("alpha", image.alpha, ("drop", "white"))
    for name, choices in (
        ("dynamic_resolution_rounding_mode", ROUNDING_MODES),
        ("dynamic_resolution_resize_mode", ("pil", "torch_bicubic_antialias")),
    ):
        check_choice(name, getattr(image, name), choices)
    for name in ("dynamic_resolution", "use_tiling", "pixel_shuffle", "use_thumbnail"):
        check_flag(name, getattr(image, name))
    counts = ("patch_dim", "spatial_merge_size", "temporal_patch_size")
    for name in (*counts, *_FIELDS_OF_RULE[rule_of(image)]):
        check_count(name, getattr(image, name), 1, None if name == "max_area" else MAX_COUNT)
    for name in ("img_h", "img_w"):  # Under any rule, these are the encoder's own size.
        if getattr(image, name) is not None:
            check_count(name, getattr(image, name), 0, MAX_COUNT)
    if image.video_sizes is not None:
        check_kind("video_sizes", image.video_sizes, VideoSizes)
    if image.vision_model_type is not None:
        check_kind("vision_model_type", image.vision_model_type, str)
    if image.dynamic_resolution_model_length is not None:
        check_count("dynamic_resolution_model_length", image.dynamic_resolution_model_length, 5)
        check_count("dynamic_resolution_min_patches", image.dynamic_resolution_min_patches, 0)
        check_kind("dynamic_resolution_max_patches", image.dynamic_resolution_max_patches, Integral)
    if check_count("resample", image.resample, 0) > 5:
        raise InputError(
            f"resample: expected a Pillow filter, 0 to 5, found {shown(image.resample)}."
        )
    for name, values in (
        ("rescale_factor", [image.rescale_factor]),
        ("pixel_std", image.pixel_std),
    ):
        if not all(is_finite(value) and value > 0 for value in values or ()):
            raise InputError(f"{name}: expected values above 0, found {getattr(image, name)!r}.")
    return image


def rule_of(config: ImageProcessingConfig) -> str:
    """``resize_rule``, except that a size without dynamic resolution is a fixed size."""
    sized = config.img_h is not None or config.img_w is not None
    if config.resize_rule == "grid" and sized and not config.dynamic_resolution:
        return "fixed"
    return config.resize_rule


def statistics(config: ImageProcessingConfig) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and the standard deviation of each channel."""
    halves = config.vision_model_type in ("qwen-vl", "kimi-vit")
    mean, std = (HALF, HALF) if halves else (CLIP_MEAN, CLIP_STD)
    return config.pixel_mean or mean, config.pixel_std or std


def channel_values(name: str, value: Any) -> tuple[float, ...]:
    """Three floats, from one number or three."""
    values = value.tolist() if hasattr(value, "tolist") else value
    values = list(values) if isinstance(values, list | tuple) else [values]
    if len(values) not in (1, 3) or not all(map(is_finite, values)):
        raise InputError(f"{name}: expected one finite number or three, found {value!r}.")
    return tuple(map(float, values * (3 // len(values))))


def check_kind(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise InputError(f"{name}: expected {kind.__name__}, found {type(value).__name__}.")
