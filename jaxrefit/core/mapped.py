"""Arrays that live in temporary files, for copies that need not stay in memory."""

import math
import os
import tempfile
from pathlib import Path

import numpy as np

from jaxrefit.core.dtypes import Shape
from jaxrefit.core.errors import StoreError


class MappedFiles:
    """Memory in temporary files, which are unlinked at once so that none is left behind."""

    def __init__(self, directory: str | os.PathLike[str] | None) -> None:
        self._directory = directory
        self._arena = np.zeros(0, np.uint8)
        self._mapped = 0

    def zeros(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        # Each mapping holds a file descriptor, so arrays share files, which grow with the total.
        size = math.prod(shape) * dtype.itemsize
        if size > self._arena.size:
            self._arena = self._map(max(size, 2**20, self._mapped // 8))
            self._mapped += self._arena.size
        block = self._arena[:size]
        self._arena = self._arena[size + -size % 64 :]  # The next array is aligned too.
        return block.view(dtype).reshape(shape)

    def _map(self, size: int) -> np.ndarray:
        try:
            if self._directory is not None:
                Path(self._directory).mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self._directory) as file:
                if hasattr(os, "posix_fallocate"):  # A full disk is then an error, and no SIGBUS.
                    os.posix_fallocate(file.fileno(), 0, size)
                return np.asarray(np.memmap(file, np.uint8, "w+", shape=size))
        except OSError as error:
            raise StoreError(
                f"Could not map a baseline of {size} bytes in "
                f"{self._directory or tempfile.gettempdir()}: {error}. "
                "Give it a writable directory with room for the weights."
            ) from error
