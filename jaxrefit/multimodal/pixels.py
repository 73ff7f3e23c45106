"""The host half of preprocessing: decoded, resized pixels, as a packed batch holds them."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from jaxrefit.arrays.transfers import on_host
from jaxrefit.core.errors import InputError, check_count, check_flag
from jaxrefit.multimodal.config import (
    ImageProcessingConfig,
    Size,
    VideoProcessingConfig,
    check_kind,
    image_config_of,
    statistics,
)
from jaxrefit.multimodal.decoding import (
    MAX_PIXELS,
    Clip,
    Folder,
    in_threads,
    is_file,
    load_image,
    load_video,
    named,
)
from jaxrefit.multimodal.grids import for_request, token_counts
from jaxrefit.multimodal.resize import (
    Plan,
    plan_frames,
    plan_image,
    resize,
)

if TYPE_CHECKING:
    from PIL.Image import Image

    from jaxrefit.multimodal.decoding import ImageSource, VideoSource

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True, eq=False)
class Geometry:
    """What ``Pixels`` and ``Patches`` both say of their N images, tiles or frames."""

    imgs_sizes: np.ndarray
    """int32 ``[N, 2]``: the height and width of each, after resizing."""
    num_tokens: tuple[int, ...]
    """The placeholders that each image or video needs."""
    tile_grids: tuple[Size, ...] | None = None
    """The rows and columns of each image's tiles, (0, 0) if it is whole. None without tiling."""
    num_frames: np.ndarray | None = None
    """int32: the frames of each video. None for images, as are the next two."""
    video_frame_indices: tuple[tuple[int, ...], ...] | None = None
    """Which frames of each video were taken."""
    video_fps: tuple[float, ...] | None = None
    """Each source's frames a second: 1 for a list or an array."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Pixels(Geometry):
    """One sample's media, for ``pack_batch``."""

    pixel_values: np.ndarray = dataclasses.field(repr=False)
    """``[N, 3, H, W]``, padded below and to the right with zeros: normalized float32, or uint8."""


def prepare_images(
    images: "ImageSource | Iterable[ImageSource]",
    config: ImageProcessingConfig | VideoProcessingConfig,
    *,
    normalize: bool = True,
    max_pixels: int = MAX_PIXELS,
    workers: int | None = None,
) -> Pixels:
    """Decodes and resizes one image or a list of them, on the host.

    Args:
        images: Each is a path, encoded bytes, an open file, a PIL image or an array.
        config: As from ``build_image_preprocessing_config``.
        normalize: With False the pixels stay uint8, a quarter of the bytes, and ``patchify``
            normalizes them on the device to the same bits.
        max_pixels: An image above this is refused, before it is decoded or resized.
        workers: The number of threads. None is one for each core, up to 16.

    Examples:
        >>> image = np.zeros((40, 60, 3), np.uint8)
        >>> pixels = prepare_images(image, ImageProcessingConfig(16))
        >>> pixels.pixel_values.shape, pixels.num_tokens
        ((1, 3, 48, 64), (12,))
    """
    image = _check_normalize(image_config_of(config), normalize)
    frames, geometry = resize_images(images, image, max_pixels, workers)
    return Pixels(pixel_values=_stack(frames, image, normalize, workers), **vars(geometry))


def prepare_videos(
    videos: "VideoSource | Iterable[VideoSource]",
    config: VideoProcessingConfig,
    *,
    normalize: bool = True,
    frame_root: Folder | None = None,
    max_pixels: int = MAX_PIXELS,
    workers: int | None = None,
) -> Pixels:
    """``prepare_images``, for the sampled frames of one video or a list of them.

    A video is a path, encoded bytes, an open file, a list of frames, a 4-D array or a frame
    manifest. A manifest may name only files inside ``frame_root``.

    >>> config = VideoProcessingConfig(
    ...     ImageProcessingConfig(16, dynamic_resolution=True), num_frames=3
    ... )
    >>> prepare_videos(np.zeros((9, 32, 32, 3), np.uint8), config).video_frame_indices
    ((0, 4, 8),)
    """
    image = _check_normalize(image_config_of(config), normalize)
    frames, geometry = resize_videos(videos, config, frame_root, max_pixels, workers)
    return Pixels(pixel_values=_stack(frames, image, normalize, workers), **vars(geometry))


def resize_images(
    images: Any, config: ImageProcessingConfig, max_pixels: int, workers: int | None
) -> tuple[list[np.ndarray], Geometry]:
    """Each image or tile as ``[3, H, W]``: uint8 grey levels, or else normalized float32."""
    check_count("max_pixels", max_pixels, 1)
    sources = _as_list("images", images, ndim=4)
    config = for_request(config, len(sources))

    def load(source: Any) -> tuple[list[np.ndarray], Size]:
        image = load_image(source, config.alpha, max_pixels)
        plan = plan_image(image.height, image.width, config)
        return _resized(image, plan, config, max_pixels), plan.tiles

    loaded = _each("images", load, sources, workers)
    frames = [frame for tiles, _ in loaded for frame in tiles]
    sizes = _sizes(frames)
    counts = iter(token_counts(sizes, None, config))
    return frames, Geometry(
        imgs_sizes=sizes,
        num_tokens=tuple(sum(next(counts) for _ in tiles) for tiles, _ in loaded),
        tile_grids=tuple(grid for _, grid in loaded) if config.use_tiling else None,
    )


def resize_videos(
    videos: Any,
    config: VideoProcessingConfig,
    frame_root: Folder | None,
    max_pixels: int,
    workers: int | None,
) -> tuple[list[np.ndarray], Geometry]:
    """``resize_images``, for videos."""
    check_kind("config", config, VideoProcessingConfig)
    check_count("max_pixels", max_pixels, 1)
    image_config = config.image_config
    if not image_config.dynamic_resolution or image_config.use_tiling:
        raise InputError(
            "config: a video needs dynamic_resolution=True and use_tiling=False, found "
            f"{image_config.dynamic_resolution} and {image_config.use_tiling}. Build the image "
            "config with dynamic_resolution=True, from a processor that does not split images."
        )

    if image_config.video_sizes is not None and image_config.video_sizes.refusal is not None:
        raise InputError(f"config: cannot size videos: {image_config.video_sizes.refusal}")

    def load(source: Any) -> Clip:
        first_size = None

        def shrink(frame: "Image", count: int) -> np.ndarray:
            nonlocal first_size
            first_size = first_size or (frame.height, frame.width)
            plan = plan_frames(*first_size, count, config)
            return _resized(frame, plan, image_config, max_pixels)[0]

        return load_video(source, config, shrink, frame_root, max_pixels)

    clips = _each("videos", load, _as_list("videos", videos, ndim=5), workers)
    frames = [frame for clip in clips for frame in clip.frames]
    sizes, num_frames = _sizes(frames), np.array([len(clip.frames) for clip in clips], np.int32)
    return frames, Geometry(
        imgs_sizes=sizes,
        num_tokens=tuple(token_counts(sizes, num_frames, config)),
        num_frames=num_frames,
        video_frame_indices=tuple(tuple(clip.indices) for clip in clips),
        video_fps=tuple(clip.fps for clip in clips),
    )


def normalized(levels: np.ndarray, config: ImageProcessingConfig) -> np.ndarray:
    """``[3, ...]`` grey levels as float32, with the roundings of transformers' PIL processors."""
    mean, std = np.array(statistics(config), np.float32).reshape(2, 3, *[1] * (levels.ndim - 1))
    return ((levels.astype(np.float64) * config.rescale_factor).astype(np.float32) - mean) / std


def level_table(config: ImageProcessingConfig) -> np.ndarray:
    """``[3, 256]``: the normalized value of each grey level in each channel."""
    return normalized(np.tile(np.arange(256), (3, 1)), config)


def _resized(
    image: "Image", plan: Plan, config: ImageProcessingConfig, max_pixels: int
) -> list[np.ndarray]:
    frames = resize(image, plan, config, max_pixels)
    return [frame if frame.dtype == np.uint8 else normalized(frame, config) for frame in frames]


def _check_normalize(config: ImageProcessingConfig, normalize: bool) -> ImageProcessingConfig:
    if not check_flag("normalize", normalize) and config.dynamic_resolution_resize_mode != "pil":
        raise InputError(
            f"normalize: expected True, since {config.dynamic_resolution_resize_mode!r} does not "
            "give 8-bit pixels, found False."
        )
    return config


def _as_list(name: str, sources: Any, ndim: int) -> list[Any]:
    """The items of a list, an iterator or an array of ``ndim`` axes; anything else is one item."""
    if getattr(sources, "ndim", None) == ndim:
        return list(on_host(name, sources))
    if not hasattr(sources, "__next__") or hasattr(sources, "read"):
        return list(sources) if isinstance(sources, list | tuple) else [sources]
    items = list(sources)
    changeable = [id(item) for item in items if not is_file(item)]
    if len(set(changeable)) < len(changeable):  # By now it holds only its last content.
        raise InputError(
            f"{name}: expected a new object at each step of the iterator, found one twice, as "
            "from ImageSequence.Iterator or a reused buffer. Pass [x.copy() for x in iterator]."
        )
    return items


def _each(name: str, load: Callable[[Any], T], sources: list[Any], workers: int | None) -> list[T]:
    """Loads each object once: two threads cannot share a file, or a PIL image not yet decoded."""
    firsts: dict[int, int] = {}
    for index, source in enumerate(sources):
        firsts.setdefault(id(source), index)

    def load_at(index: int) -> T:
        with named(f"{name}[{index}]", sources[index]):
            return load(sources[index])

    loaded = dict(zip(firsts, in_threads(load_at, list(firsts.values()), workers), strict=True))
    return [loaded[id(source)] for source in sources]


def _sizes(frames: Sequence[np.ndarray]) -> np.ndarray:
    return np.array([frame.shape[1:] for frame in frames], np.int32).reshape(-1, 2)


def _stack(
    frames: list[np.ndarray], config: ImageProcessingConfig, normalize: bool, workers: int | None
) -> np.ndarray:
    shape = len(frames), 3, *_sizes(frames).max(axis=0, initial=0)
    stacked, table = np.zeros(shape, np.float32 if normalize else np.uint8), level_table(config)

    def fill(index: int) -> None:
        frame = frames[index]
        for out, plane, values in zip(stacked[index], frame, table, strict=True):
            out = out[: plane.shape[0], : plane.shape[1]]
            if out.dtype == plane.dtype:
                out[...] = plane
            else:
                values.take(plane, out=out, mode="wrap")  # The default mode buffers its output.

    in_threads(fill, range(len(frames)), workers)
    return stacked
