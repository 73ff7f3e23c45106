"""A place to keep arrays until they are needed, in bounded memory."""

import os
import tempfile
import threading
from collections.abc import Callable
from typing import IO, Self

import numpy as np

from jaxrefit.core.errors import StoreError

_MOST_BYTES_AT_ONCE = 2**30  # Linux moves at most 2 GiB in one call.


class Spool:
    """Keeps ``budget`` bytes in memory, and the rest in an unlinked temporary file.

    Any thread may use it.
    """

    def __init__(self, budget: int) -> None:
        self._room = budget
        self._file: IO[bytes] | None = None
        self._end = 0
        self._lock = threading.Lock()

    def reserve(self, size: int) -> bool:
        """Whether so many bytes fit in memory. If they do, the caller keeps them there itself."""
        with self._lock:
            fits = size <= self._room
            self._room -= size * fits
            return fits

    def keep(self, array: np.ndarray) -> Callable[[], np.ndarray]:
        """Takes an array of integers, and returns the function that gives it back."""
        shape, dtype, size = array.shape, array.dtype, array.nbytes
        if self.reserve(size):
            return lambda: array
        try:
            with self._lock:
                file = self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                offset, self._end = self._end, self._end + size
            data, done = np.ascontiguousarray(array).data.cast("B"), 0
            while done < size:
                done += os.pwrite(file.fileno(), data[done:][:_MOST_BYTES_AT_ONCE], offset + done)
        except OSError as error:
            raise StoreError(
                f"Could not spool {size} bytes to {tempfile.gettempdir()}: {error}. "
                "Free some space there, or set TMPDIR."
            ) from error

        def load() -> np.ndarray:
            pieces = [
                os.pread(file.fileno(), min(size - start, _MOST_BYTES_AT_ONCE), offset + start)
                for start in range(0, size, _MOST_BYTES_AT_ONCE)
            ]
            return np.frombuffer(b"".join(pieces), dtype).reshape(shape)

        return load

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
