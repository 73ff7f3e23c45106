"""What decoding images and videos has in common: files, limits, the extra, threads."""

import contextlib
import importlib
import io
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from jaxrefit.core.errors import InputError, RefitError, check_count
from jaxrefit.multimodal.config import Size

T = TypeVar("T")
U = TypeVar("U")

MAX_PIXELS = 2**26  # 8192 x 8192: a quarter of a GiB in Pillow, and under its own limit.
_MAX_WORKERS = 16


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
