"""Files that are held open, so that retention cannot take them from a reader."""

import os
import resource
import threading
import weakref

from jaxrefit.core.errors import StoreError

# Pinned files may take half of the descriptors that this process is allowed.
free_pins = threading.Semaphore(resource.getrlimit(resource.RLIMIT_NOFILE)[0] % 2**31 // 2)


class PinnedFile:
    """An open file, which stays readable after its deletion for as long as this object lives."""

    def __init__(self, descriptor: int, name: str) -> None:
        weakref.finalize(self, _unpin, descriptor)
        self._descriptor, self._name = descriptor, name
        self.size = os.fstat(descriptor).st_size

    def read(self, start: int, size: int) -> bytes:
        """Some of its bytes. Any thread may call this."""
        try:
            return os.pread(self._descriptor, size, start)
        except OSError as error:
            raise StoreError(f"Could not read {self._name}: {error}. Pull again.") from error


def _unpin(descriptor: int) -> None:
    os.close(descriptor)
    free_pins.release()
