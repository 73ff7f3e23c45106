"""The rows and columns of patches that each rule gives an image, and the tokens that they take."""

import dataclasses
import math

import numpy as np

from jaxrefit.core.errors import InputError, check_choice, check_count, check_flag
from jaxrefit.multimodal.config import (
    MAX_COUNT,
    ROUNDING_MODES,
    Config,
    ImageProcessingConfig,
    Size,
    VideoProcessingConfig,
    VideoSizes,
    image_config_of,
)

_MAX_SIDE = 2**63 - 1
_QWEN_WIDEST_ASPECT = 200
_QWEN_ROOM_ABOVE_MINIMUM = 1.05  # A cap leaves a frame at least this much of the least area.


def patch_grid(height: int, width: int, config: ImageProcessingConfig) -> Size:
    """The rows and columns of patches for an image, at close to its own resolution.

    Both are positive multiples of the merge size, and their product is at most
    ``dynamic_resolution_max_patches``, even where that leaves it under the minimum.

    >>> patch_grid(480, 640, ImageProcessingConfig(16))
    (9, 13)
    >>> patch_grid(16, 4096, ImageProcessingConfig(16, spatial_merge_size=2))
    (2, 64)
    """
    if not hasattr(config, "patch_dim"):
        raise InputError(f"config: expected ImageProcessingConfig, found {type(config).__name__}.")
    sides = check_count("height", height, 1, _MAX_SIDE), check_count("width", width, 1, _MAX_SIDE)
    patch = check_count("patch_dim", config.patch_dim, 1, MAX_COUNT)
    mode = config.dynamic_resolution_rounding_mode
    check_choice("dynamic_resolution_rounding_mode", mode, ROUNDING_MODES)
    merge, most = merge_size(config), _budget(config)
    least = check_count(
        "dynamic_resolution_min_patches", config.dynamic_resolution_min_patches, 0, MAX_COUNT
    )
    if mode == "ceil" and least > most:
        raise InputError(
            f"dynamic_resolution_min_patches: expected at most the maximum, {most}, found {least}."
        )

    # The order of these float operations is Megatron-Core's; another gives other grids.
    rows, cols = (math.ceil(n / patch) if mode == "ceil" else round(n / patch + 0.5) for n in sides)
    shrink = min(math.sqrt(most / (rows * cols)), 1)
    rows, cols = math.floor(shrink * rows), math.floor(shrink * cols)
    if rows * cols < least and (mode == "ceil" or most > least):
        grow = math.sqrt(least / max(rows * cols, 1))
        rows, cols = math.ceil(grow * rows), math.ceil(grow * cols)
    rows = round_up(rows, merge) if round_up(rows, merge) * cols <= most else rows - rows % merge
    cols = round_up(cols, merge) if rows * round_up(cols, merge) <= most else cols - cols % merge
    return fit_budget(rows, cols, merge, most)


def video_grid(height: int, width: int, config: VideoProcessingConfig) -> Size:
    """The grid of a video's frames, which aims at the whole budget whatever their size."""
    merge, most = merge_size(config.image_config), _budget(config.image_config)
    rows = cols = math.isqrt(most)
    if config.video_maintain_aspect_ratio:
        aspect = width / height
        rows, cols = (max(round(math.sqrt(n)), 1) for n in (most / aspect, most * aspect))
    if round_up(rows, merge) * round_up(cols, merge) <= most:
        return round_up(rows, merge), round_up(cols, merge)
    return fit_budget(rows - rows % merge, cols - cols % merge, merge, most)


def qwen2_video_grid(
    height: int, width: int, count: int, config: ImageProcessingConfig, sizes: VideoSizes
) -> Size:
    """Each frame has a budget. With a cap, the frames also share nine tenths of its tokens."""
    most = sizes.max_area
    if sizes.max_video_tokens is not None:
        block = config.patch_dim * merge_size(config)
        shared = int(sizes.max_video_tokens * block * block * 0.9)
        most = min(most, shared * config.temporal_patch_size // count)
        most = max(most, int(sizes.min_area * _QWEN_ROOM_ABOVE_MINIMUM))
    most = min(most, sizes.max_frame_area)
    return area_grid(height, width, config, min(sizes.min_area, most), most)


def qwen3_video_grid(
    height: int, width: int, count: int, config: ImageProcessingConfig, sizes: VideoSizes
) -> Size:
    """The whole video has one budget, so the more frames it has, the smaller they are."""
    block = config.patch_dim * merge_size(config)
    most = sizes.max_area
    if sizes.max_video_tokens is not None:  # Here it caps a frame.
        of_frame = min(sizes.max_video_tokens * block**2, most // count)
        most = max(of_frame, int(sizes.min_area * _QWEN_ROOM_ABOVE_MINIMUM)) * count
    frames = round_up(count, config.temporal_patch_size)
    most = min(most, sizes.max_frame_area * frames)
    if min(height, width) < block:
        scale = block / min(height, width)
        height = int(height * scale)
        width = int(width * scale)
    return area_grid(height, width, config, min(sizes.min_area, most), most, frames)


def area_grid(
    height: int, width: int, config: ImageProcessingConfig, least: int, most: int, frames: int = 1
) -> Size:
    """Qwen's grid, for ``frames`` that have from ``least`` to ``most`` pixels together.

    Its processors refuse an aspect above 200; here that is squeezed to fit.
    """
    merge = merge_size(config)
    block = config.patch_dim * merge
    blocks = [round(side / block) for side in (height, width)]
    area = frames * math.prod(blocks) * block**2
    if area > most:
        scale = math.sqrt(frames * height * width / most)
        blocks = [max(math.floor(side / scale / block), 1) for side in (height, width)]
    elif area < least:
        scale = math.sqrt(least / (frames * height * width))
        blocks = [math.ceil(side * scale / block) for side in (height, width)]
    rows, cols = blocks[0] * merge, blocks[1] * merge
    if max(height, width) / min(height, width) > _QWEN_WIDEST_ASPECT:
        return fit_budget(rows, cols, merge, most // frames // config.patch_dim**2)
    return rows, cols


def filling_grid(height: int, width: int, config: ImageProcessingConfig, area: int) -> Size:
    """Gemma 4's grid: scale to ``area`` pixels, and round each side down to whole merge blocks."""
    merge = merge_size(config)
    block = config.patch_dim * merge
    scale = math.sqrt(area / (height * width))
    down = math.floor(scale * height / block)
    across = math.floor(scale * width / block)
    if down == 0 or across == 0:  # A thin image becomes one line of blocks.
        length = max(min(max(height, width) // min(height, width), area // block**2), 1)
        return (merge, length * merge) if down == 0 else (length * merge, merge)
    return down * merge, across * merge


def fit_budget(rows: int, cols: int, merge: int, most: int) -> Size:
    """Gives each side at least one merge block, then trims the longer until ``most`` holds."""
    longest = most // merge**2 * merge  # The loop would get here too, in many more steps.
    rows, cols = (max(min(side, longest), merge) for side in (rows, cols))
    while rows * cols > max(most, merge**2):
        rows, cols = (rows - merge, cols) if rows > cols else (rows, cols - merge)
    return rows, cols


def for_request(config: ImageProcessingConfig, images: int) -> ImageProcessingConfig:
    """``config``, with the budget that its model length leaves each image of a request."""
    length = config.dynamic_resolution_model_length
    if length is None:
        return config
    least, cap = config.dynamic_resolution_min_patches, config.dynamic_resolution_max_patches
    most = max((length - 4) * config.spatial_merge_size**2, least * images)
    most = max(min(most, cap) if cap > 0 else most, least)
    return dataclasses.replace(config, dynamic_resolution_max_patches=most)


def grids_of(sizes: np.ndarray, config: ImageProcessingConfig) -> np.ndarray:
    """``[N, 2]`` rows and columns of patches, for the ``[N, 2]`` sizes of resized images."""
    merge = merge_size(config)
    grids = sizes.astype(np.int64) // config.patch_dim
    # An encoder of one size may leave a margin unread, as 14-pixel patches do of 384 pixels.
    own_size = (sizes == (config.img_h or 0, config.img_w or 0)).all(axis=1, keepdims=True)
    whole = (grids > 0) & (grids % merge == 0) & (own_size | (sizes % config.patch_dim == 0))
    if not whole.all():
        row = int(np.argmin(whole.all(axis=1)))
        raise InputError(
            f"imgs_sizes[{row}]: expected positive multiples of {config.patch_dim * merge} (patch "
            f"{config.patch_dim}, merge {merge}), found {sizes[row].tolist()}. Give the sizes "
            "after resizing, and the config that resized them."
        )
    return grids


def token_counts(sizes: np.ndarray, num_frames: np.ndarray | None, config: Config) -> list[int]:
    """The placeholders that each image, tile or video needs."""
    image = image_config_of(config)
    tokens = grids_of(sizes, image).prod(axis=1) // merge_size(image) ** 2
    if num_frames is None or (num_frames == 1).all():
        return tokens.tolist()
    if not isinstance(config, VideoProcessingConfig):
        raise InputError(
            "config: expected a VideoProcessingConfig for a video, found an "
            "ImageProcessingConfig. Make one with build_video_preprocessing_config."
        )
    firsts = np.cumsum(num_frames) - num_frames
    differs = (sizes != np.repeat(sizes[firsts], num_frames, axis=0)).any(axis=1)
    if differs.any():
        row = int(np.argmax(differs))
        raise InputError(
            f"imgs_sizes[{row}]: expected {sizes[row - 1].tolist()}, the size of the frame "
            f"before it in its video, found {sizes[row].tolist()}."
        )
    return (tokens[firsts] * -(-num_frames // config.temporal_patch_size)).tolist()


def merge_size(config: ImageProcessingConfig) -> int:
    """The side, in patches, of the square that becomes one token."""
    merge = check_count("spatial_merge_size", config.spatial_merge_size, 1, MAX_COUNT)
    return max(merge, 2) if check_flag("pixel_shuffle", config.pixel_shuffle) else merge


def round_up(value: int, multiple: int) -> int:
    return value + -value % multiple


def _budget(config: ImageProcessingConfig) -> int:
    most = config.dynamic_resolution_max_patches
    most = check_count("dynamic_resolution_max_patches", most, merge_size(config) ** 2)
    return min(most, 4 * _MAX_SIDE**2)  # No image has more, and a float could not hold any int.
