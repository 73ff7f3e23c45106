"""Directories in which files are finished out of sight, and which a killed writer leaves behind."""

import contextlib
import fcntl
import os
import shutil
from pathlib import Path

_LOCK = "lock"


class Staging:
    """A new directory, locked for as long as it is in use."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        while not self._claim():  # Another writer may clear it in the moment before it is locked.
            pass

    def _claim(self) -> bool:
        self.directory.mkdir(parents=True, exist_ok=True)
        try:
            self._lock = (self.directory / _LOCK).open("wb")
        except FileNotFoundError:
            return False
        with contextlib.suppress(OSError):  # Where there are no locks, nothing is cleared either.
            fcntl.flock(self._lock, fcntl.LOCK_EX)
        if not (claimed := (self.directory / _LOCK).exists()):
            self.release()
        return claimed

    def release(self) -> None:
        self._lock.close()

    def discard(self) -> None:
        self.release()
        shutil.rmtree(self.directory, ignore_errors=True)


def clear_if_abandoned(directory: Path) -> None:
    with contextlib.suppress(OSError), (directory / _LOCK).open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(directory)


def link_or_copy(source: str | Path, destination: str | Path) -> None:
    """Gives a file a second name, or where there are no hard links, a durable copy."""
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy2(source, destination)
        flush(Path(destination))


def write_durably(file: Path, data: bytes) -> None:
    file.write_bytes(data)
    flush(file)


def flush(path: Path) -> None:
    """Makes a file's data, or a directory's list of names, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
