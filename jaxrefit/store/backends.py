"""Where a store's objects live: in a directory, or in a bucket that obstore reaches.

A ``Backend`` makes single requests. ``Store`` adds what all backends share: errors that name the
object, retries of writes, and the commit.
"""

import contextlib
import errno
import functools
import os
import random
import re
import resource
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar, cast
from urllib.parse import quote
from urllib.request import url2pathname

import obstore
from obstore import exceptions
from obstore.store import AzureStore, GCSStore, LocalStore, MemoryStore, S3Store, from_url

from jaxrefit.core.errors import CorruptError, InputError, StoreError
from jaxrefit.core.threads import Job, in_parallel
from jaxrefit.files import access, cloud

T = TypeVar("T")
Buffer = bytes | memoryview
ObjectStore = S3Store | GCSStore | AzureStore | LocalStore | MemoryStore
StoreLocation = str | os.PathLike[str] | ObjectStore

MAX_READ_BYTES = 2**27  # No record is this large, and a larger part is read in ranges.
READS_AT_ONCE = 64

_REMOTE_SCHEMES = ("s3", "gs", "az")
# With one of these, as an option or in the environment, obstore signs in to Google by itself.
_OBSTORE_SIGN_IN = re.compile("(google_)?(service_account|bearer_token)", re.IGNORECASE)
_UNIT_SECONDS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
_NOT_FOUND = (FileNotFoundError, IsADirectoryError, exceptions.NotFoundError)
_NO_HARD_LINKS = (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP)
# Pinned files may take half of the descriptors that this process is allowed.
_pins = threading.Semaphore(resource.getrlimit(resource.RLIMIT_NOFILE)[0] % 2**31 // 2)


class Retries(NamedTuple):
    """How often a failed write is tried again, and how long any request may take with its retries.

    The defaults are obstore's.
    """

    times: int = 10
    seconds: float = 180.0
    first_pause: float = 0.1
    longest_pause: float = 15.0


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
    _pins.release()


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
        if not _pins.acquire(blocking=False):
            return None
        try:
            descriptor = os.open(self._file(key), os.O_RDONLY)
        except OSError:  # The read that takes its place reports the cause.
            _pins.release()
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


class ObstoreBackend(Backend):
    """S3, Google Cloud Storage, Azure, or obstore's store in memory."""

    is_local = False

    def __init__(self, store: ObjectStore, name: str) -> None:
        self.name = name
        self._client = store
        self.overwrite_seconds = 1.0 if isinstance(store, GCSStore) else 0.0
        self.retries = Retries(times=0) if isinstance(store, MemoryStore) else Retries()
        if config := getattr(store, "retry_config", None):
            self.retries = Retries(
                config["max_retries"],
                config["retry_timeout"].total_seconds(),
                config["backoff"]["init_backoff"].total_seconds(),
                config["backoff"]["max_backoff"].total_seconds(),
            )
        if not isinstance(store, MemoryStore | LocalStore):  # One try always has its full time.
            one_try = _seconds(str((store.client_options or {}).get("timeout", "30s")))
            self.retries = self.retries._replace(seconds=max(self.retries.seconds, one_try))

    @property
    def _store(self) -> ObjectStore:
        if not isinstance(self._client, MemoryStore):
            cloud.refuse_if_forked(self.name)
        return self._client

    def create(self, key: str, pieces: Sequence[Buffer]) -> bool:
        try:  # A multipart upload cannot be conditional.
            obstore.put(self._store, key, b"".join(pieces), mode="create", use_multipart=False)
        except exceptions.AlreadyExistsError:
            return False
        return True

    def overwrite(self, key: str, data: bytes) -> None:
        obstore.put(self._store, key, data, use_multipart=False)

    def flush(self, key: str) -> None:
        """A bucket answers a write only once it is durable."""

    def read(self, key: str, check_size: Callable[[int], None]) -> Buffer:
        response = obstore.get(self._store, key)
        check_size(response.meta["size"])
        return memoryview(response.bytes())

    def read_range(self, key: str, start: int, end: int) -> Buffer:
        return memoryview(obstore.get_range(self._store, key, start=start, end=end))

    def pin(self, key: str) -> None:
        return None

    def modified(self, key: str) -> None:
        return None

    def keys(self, folder: str, after: str | None) -> list[str]:
        listing = obstore.list(self._store, folder, offset=after).collect()
        return [entry["path"] for entry in listing]

    def sizes(self, folder: str) -> dict[str, int]:
        listing = obstore.list(self._store, folder).collect()
        return {entry["path"]: entry["size"] for entry in listing}

    def delete(self, keys: Sequence[str]) -> None:
        def delete_one(key: str) -> None:
            with contextlib.suppress(*_NOT_FOUND):
                obstore.delete(self._store, key)

        try:
            obstore.delete(self._store, keys)
        except _NOT_FOUND:  # GCS and Azure refuse an absent key, and obstore then stops.
            list(in_parallel([(0, functools.partial(delete_one, key)) for key in keys], 0))


def _seconds(duration: str) -> float:
    """The whole seconds of a duration as obstore writes or reads it, such as ``1h 30m``."""
    terms = re.findall(r"([\d.]+) *(?!ms|milli)([dhms])", duration)
    return sum(float(count) * _UNIT_SECONDS[unit] for count, unit in terms)


def _open_bucket(url: str, options: Mapping[str, Any]) -> Backend:
    # obstore would cut the URL there, or unescape it, so two URLs could be one store.
    if special := re.search("[?#]|%[0-9A-Fa-f]{2}", url):
        raise InputError(
            f"url: expected a store's URL with no ?, # or percent-escape, found {special[0]!r} in "
            f"{cloud.without_secrets(url)!r}. Choose a name without it, type an escaped character "
            "as itself, and give options in storage_options."
        )
    parsed = cloud.parse_url(url)
    name = "/".join((parsed.root, *parsed.parts))
    if parsed.scheme == "gs" and _signs_in_through_google(options):
        options = {"credential_provider": cloud.GoogleTokens(name), **options}
    try:
        store = from_url(f"{parsed.root}/{quote('/'.join(parsed.parts))}", **options)
    except (exceptions.BaseError, TypeError, ValueError) as error:
        advice = ""
        if "unknown variant" in str(error):
            advice = (
                ". For such credentials, install jaxrefit[gcs] and name their file in "
                "GOOGLE_APPLICATION_CREDENTIALS, or give a credential_provider in storage_options."
            )
        raise InputError(f"Could not open {name}: {_summary(error)}{advice}") from error
    return ObstoreBackend(cast(ObjectStore, store), name)


def _signs_in_through_google(options: Mapping[str, Any]) -> bool:
    """Whether Google's library is installed, and no credentials were given for obstore alone."""
    given = [*options, *(options.get("config") or ())]
    variables = [name for name in os.environ if name.startswith("GOOGLE_")]
    if any(_OBSTORE_SIGN_IN.match(name) for name in given + variables):
        return False
    if any(name.lower().endswith("application_credentials") for name in given):
        return False
    try:
        import google.auth.transport.requests  # noqa: F401
    except ImportError:
        return False
    return True


def open_backend(url: StoreLocation, options: Mapping[str, Any] | None) -> Backend:
    """The backend of a path, a URL or an obstore store. It makes no request."""
    scheme = re.match(r"([A-Za-z][\w+.-]*)://", url) if isinstance(url, str) else None
    name = url
    if isinstance(url, str) and scheme:
        if scheme[1] in _REMOTE_SCHEMES:
            return _open_bucket(url, options or {})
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
                f"Could not {verb} {key} in {self.name}: {_summary(error)}. "
                "Use a store that supports create-if-absent, with conditional_put left on."
            ) from error
        except (exceptions.BaseError, OSError) as error:
            raise StoreError(
                f"Could not {verb} {key} in {self.name}: {_summary(error)}. "
                "Check the store, then make the same call again."
            ) from error


def _if_found(request: Callable[..., T], *arguments: Any) -> T | None:
    try:
        return request(*arguments)
    except _NOT_FOUND:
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


def _summary(error: Exception) -> str:
    return str(error).partition("\n")[0]  # obstore appends a dump of its Rust error.
