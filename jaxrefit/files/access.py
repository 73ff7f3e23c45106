"""Files on a disk or in a bucket: users' paths, JSON objects, and writes that survive a crash."""

import collections
import contextlib
import fcntl
import functools
import json
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from jaxrefit.core.errors import CorruptError, InputError, RefitError, StoreError
from jaxrefit.core.threads import in_parallel
from jaxrefit.files.buckets import BucketPath, Location, PathLike, is_bucket_url, open_bucket

MAX_JSON_BYTES = 2**28
_LOCK = "lock"
_UPLOADS = 5  # Two folders go at once, and Google's client keeps ten connections.


class Staging:
    """A new directory in which files are finished out of sight. On a disk it is locked."""

    def __init__(self, directory: Location) -> None:
        self.directory = directory
        self._lock: BinaryIO | None = None
        # Another writer may clear it in the moment before it is locked.
        while isinstance(directory, Path) and not self._claim(directory):
            self.release()

    def _claim(self, directory: Path) -> bool:
        directory.mkdir(parents=True, exist_ok=True)
        try:
            self._lock = (directory / _LOCK).open("wb")
        except FileNotFoundError:
            return False
        with contextlib.suppress(OSError):  # Where there are no locks, nothing is cleared either.
            fcntl.flock(self._lock, fcntl.LOCK_EX)
        return (directory / _LOCK).exists()

    def release(self) -> None:
        if self._lock is not None:
            self._lock.close()

    def discard(self) -> None:
        self.release()
        with contextlib.suppress(OSError):
            remove(self.directory)


def clear_if_abandoned(directory: Location) -> None:
    """Removes a ``Staging`` that nobody has locked. In a bucket, none is ever locked."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        if isinstance(directory, Path):
            lock = stack.enter_context((directory / _LOCK).open("ab"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        remove(directory)


@contextlib.contextmanager
def locked(directory: Location, seconds: float) -> Iterator[bool]:
    """Holds a directory's lock, where there are locks. Gives False if it stayed taken that long."""
    if isinstance(directory, BucketPath):
        yield True
        return
    deadline = time.monotonic() + seconds
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        is_free = _try_lock(descriptor)
        while not is_free and time.monotonic() < deadline:
            time.sleep(0.02)
            is_free = _try_lock(descriptor)
        yield is_free
    finally:
        with contextlib.suppress(OSError):  # A forked child would otherwise keep the lock.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def remove(path: Location) -> None:
    """Deletes a file, or a directory with all that is in it. One that is absent is no error."""
    if isinstance(path, BucketPath):
        path.unlink()
        path.rmtree()
    elif path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_if_empty(directory: Location) -> None:
    if isinstance(directory, Path):
        with contextlib.suppress(OSError):
            directory.rmdir()


def upload(source: Path, destination: BucketPath) -> None:
    """Copies the files under a local directory to a bucket, several at a time."""

    def send(file: Path) -> None:
        (destination / file.relative_to(source).as_posix()).write_file(file)

    files = [file for file in source.rglob("*") if file.is_file()]
    list(in_parallel([(0, functools.partial(send, file)) for file in files], 0, most=_UPLOADS))


@contextlib.contextmanager
def on_a_disk(folder: Location) -> Iterator[Path]:
    """``folder``, or for one in a bucket, a local folder that is then uploaded to it."""
    if isinstance(folder, Path):
        yield folder
        flush(folder)
        return
    with tempfile.TemporaryDirectory(prefix=folder.parent.name) as scratch:
        yield Path(scratch)
        upload(Path(scratch), folder)


def move(source: Location, destination: Location) -> None:
    """Moves a file within one disk or bucket. The destination changes in one step."""
    source.replace(destination)  # type: ignore[arg-type]


def link_or_copy(source: Location, destination: Location) -> None:
    """Gives a file a second name, or where there are no hard links, a durable copy."""
    if isinstance(source, BucketPath) or isinstance(destination, BucketPath):
        source.copy_to(destination)  # type: ignore[arg-type, union-attr]
        return
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy2(source, destination)
        flush(destination)


def write_durably(file: Location, data: bytes) -> None:
    file.write_bytes(data)
    flush(file)


def write_atomically(file: Location, data: bytes) -> None:
    """Creates or replaces a file durably, so that a reader finds the old bytes or the new."""
    if isinstance(file, BucketPath):
        file.write_bytes(data)
        return
    draft = file.with_name(f".{file.name}.tmp-{uuid.uuid4().hex[:12]}")
    try:
        write_durably(draft, data)
        move(draft, file)
    finally:
        draft.unlink(missing_ok=True)
    flush(file.parent)


def flush(path: Location) -> None:
    """Makes a file's data, or a directory's list of names, survive a power cut."""
    if isinstance(path, BucketPath):  # An object is durable once it is written.
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def resolve(path: PathLike) -> Location:
    """The directory that a user names by a path, or by a ``gs://`` or ``s3://`` URL."""
    if isinstance(path, BucketPath):
        return path
    if is_bucket_url(path):
        return open_bucket(os.fspath(path))
    if isinstance(path, str) and re.match(r"\w+://", path):
        raise InputError(
            "Expected a gs:// or s3:// URL, or the path of a directory on a local or mounted file "
            f"system, found {path!r}."
        )
    return local_path(path)


def local_path(path: Any) -> Path:
    """The absolute path, with ``~`` and links resolved. A URL is an error."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text or "\0" in text or re.match(r"\w+://", text):
        raise InputError(
            f"Expected the path of a directory on a local or mounted file system, found {path!r}."
        )
    try:
        resolved = Path(text).expanduser().resolve()
        resolved.exists()  # It raises if the name is too long, or may not be searched.
    except OSError as error:
        raise StoreError(f"{text}: {error.strerror}.") from error
    except (RuntimeError, ValueError) as error:
        raise InputError(f"Expected the path of a directory, found {text!r}: {error}") from None
    return resolved


@contextlib.contextmanager
def reporting(path: Location) -> Iterator[None]:
    """Turns an ``OSError`` into a ``StoreError`` that names ``path``."""
    try:
        yield
    except RefitError:
        raise
    except OSError as error:
        raise StoreError(f"{path}: {error}.") from error


def parse_object(text: str | bytes, *, allow_repeats: bool = False) -> dict[str, Any]:
    """Raises a ``ValueError`` with the reason, to which the caller adds the file's name.

    Bytes may have a byte-order mark, or be UTF-16.
    """
    try:
        content = json.loads(text, object_pairs_hook=None if allow_repeats else _unique)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(content, dict):
        raise ValueError(f"it holds a {type(content).__name__}")
    return content


def read_limited(file: Location, limit: int) -> bytes:
    """A file's bytes. One of more than ``limit`` bytes is refused before any is read."""
    size = file.stat().st_size
    if size > limit:
        raise CorruptError(
            f"{file}: expected at most {limit:,} bytes, found {size:,}. It is damaged, or is not "
            "the file that it should be."
        )
    if isinstance(file, BucketPath):
        return file.read_bytes()
    with file.open("rb") as stream:  # It may have been replaced since, or be a device with no end.
        return stream.read(min(os.fstat(stream.fileno()).st_size, limit))


def read_json(file: Location) -> dict[str, Any]:
    """A JSON object of up to 256 MiB. As in transformers, the last of a repeated key wins."""
    try:
        return parse_object(read_limited(file, MAX_JSON_BYTES), allow_repeats=True)
    except RefitError:
        raise
    except (OSError, ValueError) as error:
        raise CorruptError(f"{file}: cannot read it as a JSON object: {error}.") from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        ((key, _),) = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"it has the key {key!r:.80} twice")
    return found
