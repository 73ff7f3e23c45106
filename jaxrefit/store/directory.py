"""The backend of a store in a directory."""

import contextlib
import errno
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from jaxrefit.core.errors import StoreError
from jaxrefit.files import access
from jaxrefit.store.pins import PinnedFile, free_pins
from jaxrefit.store.protocol import Backend, Buffer, Retries

_NO_HARD_LINKS = (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP)


class DirectoryBackend(Backend):
    """A directory, which is made by the first write and not before."""

    is_local, overwrite_seconds, retries = True, 0.0, Retries(times=0)

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path, self._is_resolved = path, False

    def create(self, key: str, pieces: Sequence[Buffer]) -> bool:
        self._path.mkdir(parents=True, exist_ok=True)
        file = self._file(key)
        file.parent.mkdir(exist_ok=True)
        with self._staged(file, pieces, durable=True) as staged:
            try:
                os.link(staged, file)  # Unlike a rename, this fails if the name is taken.
            except FileExistsError:
                return False
            except OSError as error:
                if error.errno not in _NO_HARD_LINKS:
                    raise
                raise StoreError(
                    f"{self.name} is on a file system without hard links, which a store needs to "
                    "commit a version. If it is a mounted bucket, pass the bucket's own URL: "
                    "s3://, gs:// or az://. Otherwise use another directory."
                ) from error
        return True

    def overwrite(self, key: str, data: bytes) -> None:
        file = self._file(key)
        with self._staged(file, [data], durable=False) as staged:
            staged.replace(file)

    def flush(self, key: str) -> None:
        for folder in (self._file(key).parent, self._path):
            access.flush(folder)

    def read(self, key: str, check_size: Callable[[int], None]) -> Buffer:
        with self._file(key).open("rb", buffering=0) as file:
            check_size(os.fstat(file.fileno()).st_size)
            return file.readall()

    def read_range(self, key: str, start: int, end: int) -> Buffer:
        with self._file(key).open("rb", buffering=0) as file:
            return os.pread(file.fileno(), end - start, start)

    def pin(self, key: str) -> PinnedFile | None:
        if not free_pins.acquire(blocking=False):
            return None
        try:
            descriptor = os.open(self._file(key), os.O_RDONLY)
        except OSError:  # The read that takes its place reports the cause.
            free_pins.release()
            return None
        return PinnedFile(descriptor, f"{key} in {self.name}")

    def modified(self, key: str) -> int | None:
        return self._file(key).stat().st_mtime_ns

    def keys(self, folder: str, after: str | None) -> list[str]:
        with os.scandir(self._file(folder)) as entries:
            keys = [f"{folder}/{entry.name}" for entry in entries if entry.is_file()]
        return [key for key in keys if key > (after or "")]

    def sizes(self, folder: str) -> dict[str, int]:
        sizes = {}
        for file in self._file(folder).glob("*"):
            with contextlib.suppress(FileNotFoundError):
                sizes[f"{folder}/{file.name}"] = file.stat().st_size
        return sizes

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            self._file(key).unlink(missing_ok=True)

    def _file(self, key: str) -> Path:
        # Links are followed once. If one were later pointed at another run, retention would
        # otherwise delete that run's files.
        if not self._is_resolved:
            self._path, self._is_resolved = self._path.resolve(strict=True), True
        return self._path / key

    @contextlib.contextmanager
    def _staged(self, file: Path, pieces: Sequence[Buffer], *, durable: bool) -> Iterator[Path]:
        """Writes the pieces beside ``file``, under a name that retention knows to clear."""
        staged = file.with_name(f"{file.name}#{secrets.randbelow(10**9)}")
        try:
            with staged.open("xb") as stream:
                stream.writelines(pieces)
                if durable:
                    stream.flush()
                    os.fsync(stream.fileno())
            yield staged
        finally:
            staged.unlink(missing_ok=True)
