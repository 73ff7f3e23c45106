"""A store on any backend, with errors that name the object, deadlines, retries and the commit."""

import contextlib
import os
import random
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar
from urllib.request import url2pathname

from obstore import exceptions
from obstore.store import LocalStore

from jaxrefit.core.errors import CorruptError, InputError, StoreError
from jaxrefit.core.threads import Job, in_parallel
from jaxrefit.files import cloud
from jaxrefit.store.bucket import NOT_FOUND, ObjectStore, ObstoreBackend, first_line, open_bucket
from jaxrefit.store.directory import DirectoryBackend
from jaxrefit.store.protocol import Backend, Buffer

T = TypeVar("T")
StoreLocation = str | os.PathLike[str] | ObjectStore

MAX_READ_BYTES = 2**27  # No record is this large, and a larger part is read in ranges.
READS_AT_ONCE = 64

_REMOTE_SCHEMES = ("s3", "gs", "az")


def open_backend(url: StoreLocation, options: Mapping[str, Any] | None) -> Backend:
    """The backend of a path, a URL or an obstore store. It makes no request."""
    scheme = re.match(r"([A-Za-z][\w+.-]*)://", url) if isinstance(url, str) else None
    name = url
    if isinstance(url, str) and scheme:
        if scheme[1] in _REMOTE_SCHEMES:
            return open_bucket(url, options or {})
        name = cloud.without_secrets(url)
        if scheme[1] == "file":
            url, scheme = url2pathname(re.sub("^file://(localhost(?=/))?", "", url)), None
    if options:
        raise InputError(
            f"storage_options apply to {_REMOTE_SCHEMES} URLs, and {name!r} is not one. "
            "Leave them out."
        )
    if isinstance(url, LocalStore) and url.prefix is not None:
        return DirectoryBackend(Path(url.prefix).resolve())
    if isinstance(url, ObjectStore):
        return ObstoreBackend(url, type(url).__name__)
    path = os.fspath(url) if isinstance(url, str | os.PathLike) else None
    if scheme or not isinstance(path, str) or not path or "\0" in path:
        raise InputError(
            "url: expected a path, a file://, s3://, gs:// or az:// URL, or an obstore store, "
            f"found {name!r}."
        )
    try:
        directory = Path(path).expanduser().absolute()
        os.fsencode(directory)
    except (RuntimeError, UnicodeError):
        raise InputError(f"url: {name!r} names no directory here. Spell the path out.") from None
    return DirectoryBackend(directory)


class _Patience:
    """How much longer requests may wait for a bucket. Any thread may use it.

    Attributes:
        lost: The seconds that the present call has spent on requests that failed. It is None
            outside ``Store.one_call``, where each request has the whole time to itself.
    """

    def __init__(self) -> None:
        self.lost: float | None = None
        self._thread = threading.local()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A store may be copied or pickled, and the copy has lost no time."""
        return type(self), ()

    @contextlib.contextmanager
    def deadline(self, seconds: float) -> Iterator[float]:
        """When to give up, by ``time.monotonic``. A block inside another shares its deadline."""
        if hasattr(self._thread, "deadline"):
            yield self._thread.deadline
            return
        start = time.monotonic() - (self.lost or 0.0)
        self._thread.deadline = start + seconds
        try:
            yield self._thread.deadline
        except StoreError:
            if self.lost is not None:  # Requests that fail side by side lose their time once.
                self.lost = max(self.lost, time.monotonic() - start)
            raise
        finally:
            del self._thread.deadline


class Store:
    """A backend whose failures are ``StoreError``s. Any thread may use it."""

    def __init__(self, url: StoreLocation, options: Mapping[str, Any] | None = None) -> None:
        self.backend = open_backend(url, options)
        self.name = self.backend.name
        self._patience = _Patience()

    @contextlib.contextmanager
    def one_call(self) -> Iterator[None]:
        """Within this block, all the requests that fail share the retry time of one."""
        self._patience.lost = 0.0
        try:
            yield
        finally:
            self._patience.lost = None

    def describe(self, key: str) -> str:
        return f"{key} in {self.name}"

    def together(self, *requests: Callable[[], T]) -> list[T]:
        """The results of small requests, which are made all at once if they have far to go."""
        if self.backend.is_local or len(requests) == 1:
            return [request() for request in requests]
        return list(in_parallel([(0, request) for request in requests], 0, most=READS_AT_ONCE))

    def commit(self, key: str, pieces: Sequence[Buffer]) -> bool:
        """Creates an object durably. Returns False if other bytes have its name.

        obstore does not repeat a conditional write after a lost connection or a timeout, because
        it may have landed. Here the bytes tell whose write an object is, so that is safe.
        """

        def create() -> bool:
            if self.create(key, pieces):
                return True
            if (found := self.read(key)) is None:  # S3 answers so while another write is running.
                raise StoreError(
                    f"{self.name} refuses to create {key}, yet does not have it. Make the same "
                    "call again, and if that fails too, remove whatever has that name."
                )
            return bytes(found) == b"".join(pieces)

        with self._patience.deadline(self.backend.retries.seconds):
            try:
                is_ours = self.retrying(create)
            except StoreError:
                is_ours = False
                with contextlib.suppress(StoreError):  # The last try may have landed.
                    is_ours = bytes(self.read(key) or b"") == b"".join(pieces)
                if not is_ours:
                    raise
        if is_ours:
            with self._errors("flush", key):
                self.backend.flush(key)
        return is_ours

    def retrying(self, write: Callable[[], T]) -> T:
        """Repeats a write that is safe to repeat, for as long as its failure may pass."""
        retries = self.backend.retries
        left = retries.times
        longest = retries.first_pause
        with self._patience.deadline(retries.seconds) as deadline:
            while True:
                pause = random.SystemRandom().uniform(longest / 2, longest)
                try:
                    return write()
                except StoreError as error:
                    by_obstore = re.search(r", after (\d+) retries", str(error))
                    left -= 1 + (int(by_obstore[1]) if by_obstore else 0)
                    if left < 0 or time.monotonic() + pause > deadline or is_permanent(error):
                        raise
                time.sleep(pause)
                longest = min(2 * longest, retries.longest_pause)

    def create(self, key: str, pieces: Sequence[Buffer]) -> bool:
        return self._request("write", key, lambda: self.backend.create(key, pieces))

    def overwrite(self, key: str, data: bytes) -> None:
        self._request("write", key, lambda: self.backend.overwrite(key, data))

    def read(self, key: str) -> Buffer | None:
        """An object's bytes, or None if there is no such object."""

        def check_size(size: int) -> None:
            if size > MAX_READ_BYTES:
                raise CorruptError(
                    f"{self.describe(key)} has {size} bytes, where at most {MAX_READ_BYTES} were "
                    "expected. It is damaged, or was not written by jaxrefit."
                )

        return self._request("read", key, lambda: _if_found(self.backend.read, key, check_size))

    def read_range(self, key: str, start: int, end: int) -> Buffer | None:
        read = self.backend.read_range
        return self._request("read", key, lambda: _if_found(read, key, start, end))

    def missing(self, key: str) -> CorruptError:
        return CorruptError(
            f"{self.describe(key)} is missing. A later anchor gives a way around it: "
            "publish again, and then call Publisher.anchor()."
        )

    def modified(self, key: str) -> int | None:
        with self._errors("find", key), contextlib.suppress(FileNotFoundError):
            return self.backend.modified(key)
        return None

    def keys(self, folder: str, after: str | None = None) -> list[str]:
        keys = self._request("list", folder, lambda: _if_found(self.backend.keys, folder, after))
        return keys or []

    def sizes(self, folder: str) -> dict[str, int]:
        return self._request("list", folder, lambda: _if_found(self.backend.sizes, folder)) or {}

    def delete(self, keys: Sequence[str]) -> None:
        if keys:
            self._request("delete", f"{len(keys)} objects", lambda: self.backend.delete(keys))

    def _request(self, verb: str, key: str, request: Callable[[], T]) -> T:
        """Makes a request, and gives up on it once the retry time is over.

        A thread that is in obstore can neither be stopped nor handle a signal, so a request to a
        bucket has a thread of its own. One that is given up goes on, and may still take effect.
        """
        if self.backend.is_local:
            with self._errors(verb, key):
                return request()
        seconds = self.backend.retries.seconds
        with self._patience.deadline(seconds) as deadline, self._errors(verb, key):
            if time.monotonic() < deadline:
                job = Job(request, daemon=True)
                if job.wait(deadline - time.monotonic()):
                    return job.result()
            raise TimeoutError(f"the store did not answer within {seconds:g} seconds")

    @contextlib.contextmanager
    def _errors(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except StoreError:
            raise
        except (NotImplementedError, exceptions.NotSupportedError) as error:
            raise StoreError(
                f"Could not {verb} {key} in {self.name}: {first_line(error)}. "
                "Use a store that supports create-if-absent, with conditional_put left on."
            ) from error
        except (exceptions.BaseError, OSError) as error:
            raise StoreError(
                f"Could not {verb} {key} in {self.name}: {first_line(error)}. "
                "Check the store, then make the same call again."
            ) from error


def _if_found(request: Callable[..., T], *arguments: Any) -> T | None:
    try:
        return request(*arguments)
    except NOT_FOUND:
        return None


def is_permanent(error: StoreError) -> bool:
    """Whether the store refused a request, as for wrong credentials, and is not merely down."""
    cause = error.__cause__
    if isinstance(cause, exceptions.GenericError):  # obstore gives the status only as text.
        status = re.search(r"status code: (4\d\d)", str(cause))
        is_timeout = "RequestTimeout" in str(cause)  # S3 sends this with the status 400.
        return status is not None and status[1] not in ("408", "409", "429") and not is_timeout
    if isinstance(cause, exceptions.AlreadyExistsError):  # A 409, for writes that overlap.
        return False
    if isinstance(cause, exceptions.UnauthenticatedError):  # Signing in can have an outage too.
        return "provider: ConnectionError" not in str(cause)
    refusals = (FileNotFoundError, NotADirectoryError, PermissionError, NotImplementedError)
    return isinstance(cause, (exceptions.BaseError, *refusals))
