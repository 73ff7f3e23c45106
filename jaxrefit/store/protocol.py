"""The single requests that a place must answer to hold a store."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from jaxrefit.store.pins import PinnedFile

Buffer = bytes | memoryview


class Retries(NamedTuple):
    """How often a failed write is tried again, and how long any request may take with its retries.

    The defaults are obstore's.
    """

    times: int = 10
    seconds: float = 180.0
    first_pause: float = 0.1
    longest_pause: float = 15.0


class Backend(Protocol):
    """Requests for objects by key. A missing object is a ``FileNotFoundError``.

    Attributes:
        name: What errors and logs call the store. It holds no credentials.
        is_local: Whether it is a file system. There requests are quick, a write that failed cannot
            land later, space can run out, and a listing costs the same wherever it starts.
        overwrite_seconds: The least time between two writes to one key.
    """

    name: str
    is_local: bool
    overwrite_seconds: float
    retries: Retries

    def create(self, key: str, pieces: Sequence[Buffer]) -> bool:
        """Writes all the pieces as one object, or returns False if the key is taken."""

    def overwrite(self, key: str, data: bytes) -> None:
        """Replaces an object in one step."""

    def flush(self, key: str) -> None:
        """Makes an object that was just created survive a power cut."""

    def read(self, key: str, check_size: Callable[[int], None]) -> Buffer:
        """A whole object, once ``check_size`` has accepted its size."""

    def read_range(self, key: str, start: int, end: int) -> Buffer:
        """Some of an object. One that ends too soon gives fewer bytes, or an error."""

    def pin(self, key: str) -> PinnedFile | None:
        """The object, to be read in place later, or None if it must be copied now."""

    def modified(self, key: str) -> int | None:
        """When an object or a folder last changed, or None if that is not cheap to tell."""

    def keys(self, folder: str, after: str | None) -> list[str]:
        """The objects in a folder whose keys sort after ``after``."""

    def sizes(self, folder: str) -> dict[str, int]:
        """The size of each object in a folder, and of what unfinished writes have left there."""

    def delete(self, keys: Sequence[str]) -> None:
        """Removes those of the objects that exist."""
