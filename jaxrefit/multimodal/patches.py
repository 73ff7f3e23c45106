"""The device half of preprocessing: normalized patches, padded to a bucket, on a mesh.

The host lays bytes out as patches, since that is where the shapes are ragged. What reaches the
device has a shape that depends on the bucket alone, so a new image size compiles nothing.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from jaxrefit.arrays.programs import Program, own_context, per_shard
from jaxrefit.arrays.sharding import ShardedSpec, mesh_axes, spec_of
from jaxrefit.arrays.transfers import on_host
from jaxrefit.core.boxes import host_zeros
from jaxrefit.core.errors import InputError, check_count
from jaxrefit.multimodal.batch import check_media, video_frames
from jaxrefit.multimodal.config import (
    Config,
    ImageProcessingConfig,
    VideoProcessingConfig,
    image_config_of,
)
from jaxrefit.multimodal.decoding import MAX_PIXELS, Folder, in_threads, named
from jaxrefit.multimodal.grids import grids_of, merge_size, round_up, token_counts
from jaxrefit.multimodal.nemo_helpers import resolve_dtype
from jaxrefit.multimodal.pixels import Geometry, level_table, resize_images, resize_videos

if TYPE_CHECKING:
    from jaxrefit.multimodal.decoding import ImageSource, VideoSource

_SMALLEST_BUCKET = 256


@dataclass(frozen=True, kw_only=True, eq=False)
class Patches(Geometry):
    """The patches of several images or videos, one after another."""

    padded: jax.Array = dataclasses.field(repr=False)
    """``[1, bucket, features]`` on the device: ``num_patches`` patches, then zeros."""
    num_patches: int
    """How many of them are not padding."""

    @property
    def imgs(self) -> np.ndarray:
        """``[1, num_patches, features]``, on the host: a device slice would compile per length."""
        return np.asarray(self.padded)[:, : self.num_patches]


def patchify(
    imgs: ArrayLike,
    imgs_sizes: ArrayLike,
    config: Config,
    *,
    num_frames: ArrayLike | None = None,
    dtype: DTypeLike = jnp.float32,
    sharding: Sharding | Mesh | None = None,
    buckets: Sequence[int] | None = None,
) -> Patches:
    """Cuts resized pixels, such as a payload's, into patches on the device.

    Args:
        imgs: ``[N, 3, H, W]``. uint8 pixels are normalized; floating ones are taken to be
            normalized already.
        imgs_sizes: ``[N, 2]``: the height and width of each, without padding.
        config: The one that resized them. A video needs a ``VideoProcessingConfig``.
        num_frames: How many of the N belong to each image or video.
        dtype: That of the patches: a floating type of at most 32 bits.
        sharding: That of the ``[1, bucket, features]`` result. A mesh splits the patches over all
            its axes. Each shard gets a whole number of tokens' patches.
        buckets: The patches are padded to the smallest of these that holds them. The default is a
            power of two, from 256.

    Examples:
        >>> pixels = np.zeros((1, 3, 32, 48), np.uint8)
        >>> patches = patchify(pixels, [[32, 48]], ImageProcessingConfig(16))
        >>> patches.num_patches, patches.padded.shape
        (6, (1, 256, 768))
    """
    media = check_media(imgs, imgs_sizes, num_frames)
    pixels, sizes = on_host("imgs", media[0]), np.asarray(media[1], np.int32)
    num_frames = video_frames(media)
    if pixels.shape[1] != 3 or not (
        pixels.dtype == np.uint8 or jnp.issubdtype(pixels.dtype, jnp.floating)
    ):
        raise InputError(
            "imgs: expected [N, 3, H, W] of uint8 or normalized floats, found "
            f"{list(pixels.shape)} of {pixels.dtype}. Raw images go to preprocess_images."
        )
    if (sizes > pixels.shape[2:]).any():
        raise InputError(
            f"imgs_sizes: expected sizes within the pixels' {list(pixels.shape[2:])}, found up "
            f"to {sizes.max(axis=0).tolist()}. Give heights and widths after resizing."
        )
    geometry = Geometry(
        imgs_sizes=sizes,
        num_tokens=tuple(token_counts(sizes, num_frames, config)),
        num_frames=num_frames,
    )
    return _place(list(pixels), geometry, config, dtype, sharding, buckets, None)


def preprocess_images(
    images: "ImageSource | Iterable[ImageSource]",
    config: Config,
    *,
    dtype: DTypeLike = jnp.float32,
    sharding: Sharding | Mesh | None = None,
    buckets: Sequence[int] | None = None,
    max_pixels: int = MAX_PIXELS,
    workers: int | None = None,
) -> Patches:
    """``prepare_images`` and then ``patchify``, without the padded array between them.

    >>> patches = preprocess_images(np.zeros((32, 48, 3), np.uint8), ImageProcessingConfig(16))
    >>> patches.imgs.shape, patches.num_tokens
    ((1, 6, 768), (6,))
    """
    frames, geometry = resize_images(images, image_config_of(config), max_pixels, workers)
    return _place(frames, geometry, config, dtype, sharding, buckets, workers)


def preprocess_videos(
    videos: "VideoSource | Iterable[VideoSource]",
    config: VideoProcessingConfig,
    *,
    dtype: DTypeLike = jnp.float32,
    sharding: Sharding | Mesh | None = None,
    buckets: Sequence[int] | None = None,
    frame_root: Folder | None = None,
    max_pixels: int = MAX_PIXELS,
    workers: int | None = None,
) -> Patches:
    """``prepare_videos`` and then ``patchify``, without the padded array between them."""
    image_config_of(config)
    frames, geometry = resize_videos(videos, config, frame_root, max_pixels, workers)
    return _place(frames, geometry, config, dtype, sharding, buckets, workers)


def _place(
    frames: list[np.ndarray],
    geometry: Geometry,
    any_config: Config,
    dtype: DTypeLike,
    sharding: Sharding | Mesh | None,
    buckets: Sequence[int] | None,
    workers: int | None,
) -> Patches:
    config, dtype = image_config_of(any_config), resolve_dtype(dtype)
    if not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize > 4:
        raise InputError(f"dtype: expected a floating type of at most 32 bits, found {dtype}.")
    if isinstance(sharding, Mesh):
        sharding = NamedSharding(sharding, PartitionSpec(None, sharding.axis_names))
    if not isinstance(sharding, Sharding | None):
        raise InputError(f"sharding: expected a Sharding or a Mesh, found {sharding!r}.")

    groups = _temporal_groups(len(frames), geometry.num_frames, config.temporal_patch_size)
    grids = grids_of(geometry.imgs_sizes, config)[groups[:, 0]]
    starts = np.concatenate([[0], np.cumsum(grids.prod(axis=1))])
    count = int(starts[-1])
    bucket = _bucket(count, buckets, _row_shards(sharding) * merge_size(config) ** 2)
    shape = 1, bucket, 3 * config.temporal_patch_size * config.patch_dim**2
    source = frames[0].dtype if frames else np.dtype(np.uint8)
    source = source if source.itemsize <= 4 else np.dtype(np.float32)
    spec = spec_of(jax.ShapeDtypeStruct(shape, source, sharding=sharding), ("sharding",))
    host = host_zeros(shape, source)

    def fill(group: int) -> None:
        out = host[0, starts[group] : starts[group + 1]]
        _cut([frames[frame] for frame in groups[group]], grids[group], config, out)

    in_threads(fill, range(len(groups)), workers)
    with own_context(spec):
        patches = jax.device_put(host, sharding)
    if source == np.uint8:
        patches = _lookup_program(spec)(patches, *_lookup_tables(spec, config, count, dtype))
    elif source != dtype:
        patches = _cast_program(spec, dtype)(patches)
    return Patches(padded=patches, num_patches=count, **vars(geometry))


def _temporal_groups(frames: int, num_frames: np.ndarray | None, size: int) -> np.ndarray:
    """``[groups, size]``: the frames in each patch. The last of an image or a video repeats."""
    groups, first = [], 0
    for count in [1] * frames if num_frames is None else num_frames.tolist():
        groups += [first + min(frame, count - 1) for frame in range(round_up(count, size))]
        first += count
    return np.array(groups, int).reshape(-1, size)


def _row_shards(sharding: Sharding | None) -> int:
    if not isinstance(sharding, NamedSharding) or len(sharding.spec) < 2:
        return 1
    return math.prod(sharding.mesh.shape.get(axis, 1) for axis in mesh_axes(sharding.spec[1]))


def _bucket(count: int, buckets: Sequence[int] | None, multiple: int) -> int:
    if buckets is None:
        return round_up(max(1 << (count - 1).bit_length(), _SMALLEST_BUCKET), multiple)
    with named("buckets"):
        if not isinstance(buckets, list | tuple | range):
            raise InputError(f"expected a list of sizes, found {buckets!r}.")
        sizes = sorted(check_count("size", size, 1) for size in buckets)
        if any(size % multiple for size in sizes):
            raise InputError(
                f"expected multiples of {multiple}, for whole tokens in each shard, found {sizes}."
            )
        if not sizes or count > sizes[-1]:
            raise InputError(f"expected one that holds {count} patches, found {sizes}.")
    return next(size for size in sizes if size >= count)


def _cut(
    frames: list[np.ndarray], grid: np.ndarray, config: ImageProcessingConfig, out: np.ndarray
) -> None:
    """Writes ``[3, H, W]`` frames into ``out``, as patches of (channel, frame, y, x)."""
    patch, (rows, cols) = config.patch_dim, grid
    if config.resize_rule == "fill":  # Gemma 4 takes (y, x, channel).
        cells = out.reshape(rows, cols, len(frames), patch, patch, 3)
        for index, frame in enumerate(frames):
            pieces = frame[:, : rows * patch, : cols * patch].reshape(3, rows, patch, cols, patch)
            cells[:, :, index] = pieces.transpose(1, 3, 2, 4, 0)
        return
    block = merge_size(config) if config.resize_rule == "area" else 1
    # One patch-wide run of pixels counts as one element, so NumPy's inner loop is not that short.
    run = np.dtype((np.void, patch * out.itemsize))
    runs = out.view(run).reshape(rows // block, cols // block, block, block, 3, len(frames), patch)
    for index, frame in enumerate(frames):
        frame = frame[:, : rows * patch, : cols * patch]
        if frame.dtype != out.dtype or frame.strides[2] != out.itemsize:
            frame = np.ascontiguousarray(frame, out.dtype)
        pieces = frame.view(run).reshape(3, rows // block, block, patch, cols // block, block)
        runs[..., index, :] = pieces.transpose(1, 4, 2, 5, 0, 3)


def _lookup_tables(
    spec: ShardedSpec, config: ImageProcessingConfig, count: int, dtype: np.dtype
) -> tuple[np.ndarray, ...]:
    """For each shard: the levels' values, where each feature's channel starts, the real rows."""
    _, rows, features = spec.local_shape
    values = np.tile(level_table(config).astype(dtype).reshape(-1), (spec.shards, 1))
    columns = spec.starts[:, 2:] + np.arange(features)
    channels = columns % 3 if config.resize_rule == "fill" else columns // (spec.shape[2] // 3)
    real = spec.starts[:, 1:2] + np.arange(rows) < count
    return values, (channels * 256).astype(np.int32), real


@functools.lru_cache(maxsize=256)
def _lookup_program(spec: ShardedSpec) -> Program:
    """A table, because backends round a division differently, and the bits must be the host's."""

    def normalize_patches(
        levels: jax.Array, values: jax.Array, offsets: jax.Array, real: jax.Array
    ) -> jax.Array:
        found = values.at[levels.astype(jnp.int32) + offsets].get(
            mode="promise_in_bounds", wrap_negative_indices=False
        )
        return jnp.where(real[:, None], found, jnp.zeros((), values.dtype))

    return per_shard(normalize_patches, spec, returns_leaves=True)


@functools.lru_cache(maxsize=256)
def _cast_program(spec: ShardedSpec, dtype: np.dtype) -> Program:
    def cast_patches(patches: jax.Array) -> jax.Array:
        return patches.astype(dtype)

    return per_shard(cast_patches, spec, returns_leaves=True)
