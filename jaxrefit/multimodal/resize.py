"""Each family's steps for resizing an image, and the resizing itself.

Pillow resizes, on the host. Its 8-bit filters round and clip between their two passes, which
``jax.image.resize`` does not, and the two differ by tens of grey levels at sharp edges.
"""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxrefit.core.errors import InputError
from jaxrefit.multimodal.config import (
    BICUBIC,
    ImageProcessingConfig,
    Size,
    VideoProcessingConfig,
    rule_of,
)
from jaxrefit.multimodal.decoding import check_pixels
from jaxrefit.multimodal.grids import (
    area_grid,
    filling_grid,
    patch_grid,
    qwen2_video_grid,
    qwen3_video_grid,
    round_up,
    video_grid,
)

if TYPE_CHECKING:
    from PIL.Image import Image


_IDEFICS_LONGEST_EDGE = 4096


class Plan(NamedTuple):
    """Resize to each of ``steps`` in turn; then keep the centre ``crop``, or split into ``tiles``.

    Tiles are followed by the whole image, at the size of one. ``width_first`` fixes the order of
    a step's two passes, which Pillow otherwise chooses. The order can move a pixel by 20 levels.
    """

    steps: tuple[Size, ...]
    crop: Size | None = None
    tiles: Size = (0, 0)
    width_first: bool = False


def plan_image(height: int, width: int, config: ImageProcessingConfig) -> Plan:
    rule = rule_of(config)
    if rule == "tiles":
        return _plan_tiles(height, width, config)
    if config.use_tiling:
        raise InputError(
            f"use_tiling: expected False with resize_rule={config.resize_rule!r}, found True. "
            "The only tiling is that of Idefics3, resize_rule='tiles'."
        )
    if rule == "grid":
        return _plan_grid(patch_grid(height, width, config), config)
    if rule == "area":
        assert config.min_area and config.max_area
        grid = area_grid(height, width, config, config.min_area, config.max_area)
        return _plan_grid(grid, config)
    if rule == "fill":
        assert config.max_area
        return _plan_grid(filling_grid(height, width, config, config.max_area), config)
    assert config.img_h and config.img_w
    if rule == "fixed":
        return Plan(((config.img_h, config.img_w),))
    assert config.shortest_edge
    short = config.shortest_edge
    long = int(short * max(height, width) / min(height, width))
    return Plan(
        ((long, short) if width <= height else (short, long),), (config.img_h, config.img_w)
    )


def plan_frames(height: int, width: int, count: int, config: VideoProcessingConfig) -> Plan:
    """The plan for all of a video's ``count`` sampled frames, from the size of the first."""
    image = config.image_config
    if rule_of(image) == "grid":
        return _plan_grid(video_grid(height, width, config), image)
    sizes = image.video_sizes
    if sizes is None:
        plan = plan_image(height, width, image)
    elif sizes.rule == "gemma4":
        most = min(sizes.max_area, sizes.max_frame_area)
        plan = _plan_grid(filling_grid(height, width, image, most), image)
    elif sizes.rule == "qwen3_vl":
        plan = _plan_grid(qwen3_video_grid(height, width, count, image, sizes), image)
    else:
        plan = _plan_grid(qwen2_video_grid(height, width, count, image, sizes), image)
    return plan._replace(width_first=True)  # As torchvision, which every video processor uses.


def _plan_grid(grid: Size, config: ImageProcessingConfig) -> Plan:
    return Plan(((grid[0] * config.patch_dim, grid[1] * config.patch_dim),))


def _plan_tiles(height: int, width: int, config: ImageProcessingConfig) -> Plan:
    """Idefics3 resizes twice, and truncates the short side each time that it works one out."""
    assert config.longest_edge and config.img_h and config.img_w
    tile = config.img_h, config.img_w
    wide = width >= height
    rows, cols = _with_long_side((height, width), config.longest_edge)
    first = (max(rows + rows % 2, 1), cols) if wide else (rows, max(cols + cols % 2, 1))
    if max(first) > _IDEFICS_LONGEST_EDGE:
        rows, cols = _with_long_side(first, _IDEFICS_LONGEST_EDGE)
        first = max(rows, 1), max(cols, 1)
    if not config.use_tiling:
        return Plan((first, tile))
    rows, cols = _with_long_side(first, round_up(max(first), tile[first[1] >= first[0]]))
    tiles = max(math.ceil(rows / tile[0]), 1), max(math.ceil(cols / tile[1]), 1)
    second = tiles[0] * tile[0], tiles[1] * tile[1]
    return Plan((first, second), tiles=(0, 0) if tiles == (1, 1) else tiles)


def _with_long_side(size: Size, long: int) -> Size:
    aspect = size[1] / size[0]
    return (int(long / aspect), long) if aspect >= 1 else (long, int(long * aspect))


def resize(
    image: "Image", plan: Plan, config: ImageProcessingConfig, max_pixels: int
) -> list[np.ndarray]:
    """An RGB image, or its tiles, as ``[3, H, W]`` grey levels: uint8, or unclipped float32."""
    for size in (*plan.steps, plan.crop or (1, 1)):
        check_pixels(size, max_pixels, "after resizing")
    planes, resample = [image], config.resample
    if config.dynamic_resolution_resize_mode != "pil":
        planes, resample = [band.convert("F") for band in image.split()], BICUBIC
    for height, width in plan.steps:
        if plan.width_first and planes[0].width != width:
            planes = [plane.resize((width, plane.height), resample) for plane in planes]
        if planes[0].size != (width, height):
            planes = [plane.resize((width, height), resample) for plane in planes]
    if plan.crop:
        top, left = (height - plan.crop[0]) // 2, (width - plan.crop[1]) // 2
        box = left, top, left + plan.crop[1], top + plan.crop[0]
        planes = [plane.crop(box) for plane in planes]  # Black, where the box is the larger.
    pixels = _channels_first(planes)
    if plan.tiles == (0, 0):
        return [pixels]
    rows, cols = plan.tiles
    tiles = [tile for row in np.split(pixels, rows, 1) for tile in np.split(row, cols, 2)]
    overview = [plane.resize((width // cols, height // rows), resample) for plane in planes]
    return [*tiles, _channels_first(overview)]


def _channels_first(planes: list["Image"]) -> np.ndarray:
    if len(planes) == 3:
        return np.stack([np.asarray(plane) for plane in planes])
    return np.ascontiguousarray(np.asarray(planes[0]).transpose(2, 0, 1))
