"""Decodes images and videos, as people have them, into upright 8-bit RGB frames."""

import contextlib
import importlib
import io
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, BinaryIO, NamedTuple, TypeVar

import jax.numpy as jnp
import msgspec
import numpy as np
from numpy.typing import ArrayLike

from jaxrefit.arrays.transfers import on_host
from jaxrefit.core.errors import CorruptError, InputError, RefitError, check_count
from jaxrefit.files.access import parse_object
from jaxrefit.multimodal.config import Size, VideoProcessingConfig

if TYPE_CHECKING:
    from PIL.Image import Image

    File = str | os.PathLike[str] | bytes | BinaryIO
    ImageSource = File | Image | ArrayLike
    VideoSource = File | Sequence[ImageSource] | ArrayLike


T = TypeVar("T")
U = TypeVar("U")

MAX_PIXELS = 2**26  # 8192 x 8192: a quarter of a GiB in Pillow, and under its own limit.
_MAX_WORKERS = 16
_MAX_MANIFEST_BYTES = 2**24
_ORIENTATION = 0x0112  # The EXIF tag, and the transposition that undoes each of its values.
_TRANSPOSITIONS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}

Folder = str | os.PathLike[str]
Shrink = Callable[["Image", int], np.ndarray]  # It takes a frame, and how many are sampled.


class MissingExtraError(RefitError, ImportError):
    """A package of the ``multimodal`` extra that is not installed."""


def require(module: str, package: str) -> Any:
    """Imports a module of the extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"expected {package} to be installed, found that it cannot be imported ({error}). "
            "Run: pip install 'jaxrefit[multimodal]'"
        ) from error


def check_pixels(size: Size, max_pixels: int, when: str = "in the source") -> None:
    if not 0 < size[0] * size[1] <= max_pixels:
        raise InputError(
            f"expected 1 to {max_pixels:,} pixels {when}, found {size[0]} x {size[1]}. "
            "Use another image, or raise max_pixels."
        )


def is_file(source: object) -> bool:
    """True for a path, encoded bytes or an open file."""
    kinds = str, os.PathLike, bytes, bytearray, memoryview
    return isinstance(source, kinds) or hasattr(source, "read")


def expanded(path: str | os.PathLike[str]) -> Path:
    """With the home directory for ``~``. Unlike pathlib, this allows a file named ``~1.png``."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


@contextlib.contextmanager
def opened(source: Any) -> Iterator[BinaryIO]:
    """A seekable file, for anything that ``is_file``. A decoder never sees a name or a URL."""
    if not isinstance(source, str | os.PathLike):
        if isinstance(source, io.TextIOBase) or getattr(source, "closed", False):
            raise InputError("expected a file that is open in binary mode. Use open(path, 'rb').")
        yield io.BytesIO(source.read() if hasattr(source, "read") else source)
        return
    if isinstance(source, str) and re.match(r"data:|[a-zA-Z][\w+.-]+://", source):
        raise InputError("expected a path, found a URL. Fetch it, and pass the bytes.")
    try:
        file = expanded(source).open("rb")
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"expected a file that can be read, found: {reason}.") from None
    with file:
        yield file if file.seekable() else io.BytesIO(file.read())


@contextlib.contextmanager
def named(label: str, source: object = None) -> Iterator[None]:
    """Puts ``label``, and the path if ``source`` is one, before the message of an error."""
    try:
        yield
    except RefitError as error:
        if isinstance(source, str | os.PathLike):
            path = os.fspath(source)
            label += f" ({path if len(path) <= 300 else path[:300] + '...'!r})"
        error.args = (f"{label}: {error}",)
        raise


def in_threads(function: Callable[[T], U], items: Sequence[T], workers: int | None) -> list[U]:
    """``map``, in order. Pillow, FFmpeg and NumPy all release the GIL for their long loops."""
    if workers is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        workers = min(cores or 1, _MAX_WORKERS)
    if check_count("workers", workers, 1) == 1 or len(items) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(workers, thread_name_prefix="jaxrefit-multimodal") as pool:
        return list(pool.map(function, items))  # An error cancels what has not started.


def load_image(source: object, alpha: str, max_pixels: int) -> "Image":
    """Decodes a file, a PIL image or an array. The result may be ``source``: do not change it."""
    pil = require("PIL.Image", "Pillow")
    if is_file(source):
        with opened(source) as file, _decoding():
            # Other libraries set this flag, and Pillow then fills a missing end with grey.
            lenient = require("PIL.ImageFile", "Pillow").LOAD_TRUNCATED_IMAGES
            strict = _StrictFile(file.read()) if lenient else None
            image = pil.open(strict or file)
            if strict:
                strict.decoding = True
            return _to_rgb(image, alpha, max_pixels)
    if isinstance(source, pil.Image):
        with _decoding():
            return _to_rgb(source, alpha, max_pixels)
    if hasattr(source, "__array__"):
        array = on_host("pixels", source)
        if array.dtype.kind == "u" and array.itemsize == 2 and 0 < array.max(initial=0) < 256:
            raise InputError(
                f"expected 16-bit levels in a uint16 array, found none above {array.max()}, "
                "which would all be black. Convert it to uint8."
            )
        return _to_rgb(_from_array(array, max_pixels), alpha, max_pixels)
    raise InputError(
        f"expected a path, bytes, an open file, a PIL image or an array, "
        f"found {type(source).__name__}."
    )


class _StrictFile(io.BytesIO):
    """Refuses a decoder that asks for more than there is."""

    decoding = False

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        if self.decoding and size and not data:
            raise OSError("image file is truncated")
        return data


@contextlib.contextmanager
def _decoding() -> Iterator[None]:
    pil = require("PIL.Image", "Pillow")
    try:
        yield
    except (RefitError, MemoryError):
        raise
    except (pil.DecompressionBombError, pil.DecompressionBombWarning) as error:
        raise InputError(
            f"expected fewer pixels, found more than Pillow itself allows. {error} "
            "Use another image, or raise both max_pixels and PIL.Image.MAX_IMAGE_PIXELS."
        ) from None
    except pil.UnidentifiedImageError:
        raise CorruptError(
            "expected an image, found a file that is empty, cut short, or of a format that Pillow "
            "does not read."
        ) from None
    except Exception as error:  # Pillow's decoders raise a dozen kinds for a damaged file.
        raise CorruptError(
            f"expected a whole image, found one that is cut short, damaged or closed ({error})."
        ) from error


def _to_rgb(image: "Image", alpha: str, max_pixels: int) -> "Image":
    check_pixels((image.height, image.width), max_pixels)  # Only the header has been read.
    if image.format == "EPS":
        raise InputError("expected pixels, found PostScript, which is a program. Render it first.")
    image.load()
    if image.format == "PPM" and image.mode == "I":  # Pillow widens a 16-bit PGM to 32 bits.
        image = image.convert("I;16")
    image = _oriented(image)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255.
        image = _from_array(np.asarray(image), max_pixels)
    if image.has_transparency_data:
        image = image.convert("LA") if image.mode == "La" else image
        image = image.convert("RGBA")
        if alpha == "white":
            pil = require("PIL.Image", "Pillow")
            image = pil.alpha_composite(pil.new("RGBA", image.size, "white"), image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _oriented(image: "Image") -> "Image":
    """Applies the EXIF orientation. If that cannot be read, the pixels stay as they lie.

    Pillow's ``exif_transpose`` also writes the block again, which fails if any other tag is bad.
    """
    try:
        transposition = _TRANSPOSITIONS.get(image.getexif().get(_ORIENTATION, 1))
    except Exception:  # Pillow's parser raises many kinds of error.
        return image
    if transposition is None:
        return image
    return image.transpose(require("PIL.Image", "Pillow").Transpose[transposition])


def _from_array(array: np.ndarray, max_pixels: int) -> "Image":
    """From ``[H, W]``, ``[H, W, C]`` or ``[C, H, W]``; where both could be meant, the second."""
    if array.ndim == 2:
        array = array[..., None]
    elif array.ndim == 3 and array.shape[2] not in (1, 3, 4) and array.shape[0] in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.ndim != 3 or not 1 <= array.shape[2] <= 4:
        raise InputError(
            "expected an array of [H, W], [H, W, C] or [C, H, W] with at most 4 channels, "
            f"found {list(array.shape)}."
        )
    check_pixels((array.shape[0], array.shape[1]), max_pixels)
    levels = _grey_levels(array)
    return require("PIL.Image", "Pillow").fromarray(
        levels[..., 0] if levels.shape[2] == 1 else levels
    )


def _grey_levels(array: np.ndarray) -> np.ndarray:
    dtype = array.dtype
    if dtype == np.uint8:
        return array
    if dtype.kind == "u" and dtype.itemsize == 2:
        return (array >> 8).astype(np.uint8)  # As Pillow reads 16-bit colour.
    if dtype.kind not in "biu" and not jnp.issubdtype(dtype, jnp.floating):
        raise InputError(f"expected an array of integers, floats or bools, found {dtype}.")
    values = array.astype(np.float32)
    low, high = values.min(), values.max()
    if dtype.kind not in "iu" and low >= 0 and high <= 1:
        return np.rint(values * 255).astype(np.uint8)
    if low >= 0 and high <= 255 and (values == np.rint(values)).all():
        return values.astype(np.uint8)
    raise InputError(
        f"expected whole numbers from 0 to 255 or floats from 0 to 1, found {dtype} from {low:g} "
        f"to {high:g}. Convert it to uint8; pixels that are already normalized go to patchify."
    )


class Clip(NamedTuple):
    frames: list[np.ndarray]
    indices: list[int]
    fps: float


def frame_indices(total: int, config: VideoProcessingConfig) -> list[int]:
    """Even steps from the first frame to the last, in whole temporal patches where possible."""
    group = config.temporal_patch_size
    count = min(config.num_frames, max(total, group)) // group * group or min(group, total)
    return np.rint(np.linspace(0, total - 1, count)).astype(int).tolist()


def load_video(
    source: Any,
    config: VideoProcessingConfig,
    shrink: Shrink,
    frame_root: Folder | None,
    max_pixels: int,
) -> Clip:
    """Each chosen frame goes through ``shrink`` at once, so one is held at full size at a time."""
    if is_file(source):
        magic = config.frame_manifest_magic
        with opened(source) as file:
            if not magic or file.read(len(magic)) != magic:
                return _decode(file, config, shrink, max_pixels)
            chosen, indices, fps = _read_manifest(file, config.num_frames, frame_root)
    elif isinstance(source, list | tuple) or getattr(source, "ndim", None) == 4:
        if not len(source):
            raise InputError("expected at least one frame, found none.")
        indices, fps = frame_indices(len(source), config), 1.0
        frames = source if isinstance(source, list | tuple) else on_host("frames", source)
        chosen = [frames[index] for index in indices]
    else:
        raise InputError(
            "expected a path, bytes, an open file, a list of frames or a 4-D array, found "
            f"{type(source).__name__}. Pass the frames of one video as [frames]."
        )
    shrunk: dict[int, np.ndarray] = {}
    for index, frame in zip(indices, chosen, strict=True):
        if id(frame) not in shrunk:  # An open file can be read only once.
            with named(f"frame {index}", frame):
                image = load_image(frame, config.image_config.alpha, max_pixels)
                shrunk[id(frame)] = shrink(image, len(indices))
    return Clip([shrunk[id(frame)] for frame in chosen], indices, fps)


def _decode(file: BinaryIO, config: VideoProcessingConfig, shrink: Shrink, max_pixels: int) -> Clip:
    """Decodes once if the container's frame count is right, and twice if it is not."""
    av = require("av", "PyAV")
    require("PIL.Image", "Pillow")

    def scan(known_total: int | None) -> tuple[dict[int, np.ndarray], list[int], int, float]:
        """The chosen frames by index, their indices, the frames in the file, and their rate."""
        file.seek(0)
        # With no protocol allowed, a playlist cannot make FFmpeg open other files or hosts.
        with av.open(file, "r", container_options={"protocol_whitelist": "none"}) as container:
            if not container.streams.video:
                raise InputError(
                    "expected a video stream, found none: the file is cut short, or audio."
                )
            stream = container.streams.video[0]
            if (codec := stream.codec_context) is None:
                raise InputError("expected a video, found a codec that FFmpeg does not decode.")
            check_pixels((codec.height or 1, codec.width or 1), max_pixels)
            expected = known_total or stream.frames
            wanted = frame_indices(expected, config) if expected else []
            kept = {}
            total = 0
            for packet in container.demux(stream):
                if packet.is_corrupt:
                    raise CorruptError(f"expected a whole video, found it cut at frame {total}.")
                for frame in packet.decode():
                    check_pixels((frame.height, frame.width), max_pixels)
                    if total in wanted:
                        kept[total] = shrink(_upright(frame), len(wanted))
                    total += 1
            return kept, wanted, total, float(stream.average_rate or stream.guessed_rate or 1)

    try:
        kept, indices, total, fps = scan(None)
        if not total:
            raise CorruptError("expected at least one frame, found none that decodes.")
        if indices != frame_indices(total, config):
            # No frame is kept, since the number of frames may have set their size.
            kept.clear()
            kept, indices, _, _ = scan(total)
    except (av.FFmpegError, OSError) as error:
        raise CorruptError(
            "expected a video, found a file that is cut short, damaged, or of a format that FFmpeg "
            f"does not read ({error.strerror})."
        ) from error
    return Clip([kept[index] for index in indices], indices, fps)


def _upright(frame: Any) -> "Image":
    """Phones store portrait video on its side, with the angle in the container."""
    image = frame.to_image()
    return image.rotate(frame.rotation, expand=True) if frame.rotation else image


class _Timing(msgspec.Struct):
    frames_indices: list[Annotated[int, msgspec.Meta(ge=0)]] | msgspec.UnsetType = msgspec.UNSET
    fps: Annotated[float, msgspec.Meta(gt=0, le=sys.float_info.max)] = 1.0


class _FrameManifest(msgspec.Struct):
    """The frames of a video that were sampled ahead of time."""

    frame_paths: list[Annotated[str, msgspec.Meta(min_length=1)]]
    metadata: _Timing | None = None


def _read_manifest(
    file: BinaryIO, count: int, root: Folder | None
) -> tuple[list[Any], list[int], float]:
    """The paths, indices and rate of a manifest's ``count`` frames."""
    text = file.read(_MAX_MANIFEST_BYTES + 1)
    if len(text) > _MAX_MANIFEST_BYTES:
        raise CorruptError(f"manifest: expected at most {_MAX_MANIFEST_BYTES:,} bytes, found more.")
    try:
        manifest = msgspec.convert(parse_object(text, allow_repeats=True), _FrameManifest)
    except ValueError as error:
        raise CorruptError(
            f"manifest: expected a JSON object that lists frames: {error}."
        ) from None
    paths, timing = manifest.frame_paths, manifest.metadata or _Timing()
    indices = (
        list(range(count)) if timing.frames_indices is msgspec.UNSET else timing.frames_indices
    )
    for field, values in (("frame_paths", paths), ("metadata.frames_indices", indices)):
        if len(values) != count:
            raise CorruptError(
                f"manifest.{field}: expected num_frames = {count} entries, found {len(values)}."
            )
    if not isinstance(root, str | os.PathLike):
        raise InputError(
            "frame_root: expected the directory that a manifest's frames may be read from, "
            f"found {root!r}."
        )
    return [_inside(expanded(root).resolve(), path) for path in paths], indices, timing.fps


def _inside(root: Path, path: str) -> Path:
    try:
        resolved = (root / path).resolve()
    except (OSError, ValueError, RuntimeError) as error:
        raise CorruptError(f"manifest: expected a path, found {path!r:.200} ({error}).") from None
    if not resolved.is_relative_to(root):
        raise InputError(
            f"manifest: expected a frame inside frame_root, {str(root)!r}, found {path!r:.200}."
        )
    return resolved
