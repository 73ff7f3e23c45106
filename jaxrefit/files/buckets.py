"""Directories in Cloud Storage and S3, with the part of ``pathlib.Path`` that jaxrefit uses.

Checkpoints, Hugging Face directories and adapters go through this module, so the same code serves a
disk and a bucket. Credentials and endpoints come from the environment.
"""

import contextlib
import dataclasses
import errno
import functools
import io
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from jaxrefit.core.errors import RefitError, StoreError
from jaxrefit.core.threads import in_parallel
from jaxrefit.files import cloud

_PIECE_BYTES = 2**25  # The size of one request of a large upload or download.
_MAX_MIME_BYTES = 2**18
_REQUESTS = 8  # How many run at a time.
_PAUSES = (0.1, 0.5, 2.0, 5.0)  # The seconds between the tries of a conditional write.
_MAX_S3_COPY_BYTES = 5 * 2**30
# S3 takes minutes to copy a shard. It sends white space meanwhile, so only silence is a stall.
_S3_COPY_TIMEOUTS = {"timeout": "1h", "read_timeout": "5m"}
_S3_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")  # The first wins.


class ObjectInfo(NamedTuple):
    """``version`` changes whenever the object is replaced."""

    st_size: int
    version: str


class Bucket(Protocol):
    """What a cloud must provide. A missing object is a ``FileNotFoundError``."""

    def children(self, prefix: str) -> list[str]:
        """The keys of the objects directly under ``prefix``, and of the folders, with their /."""

    def keys(self, prefix: str, limit: int | None = None) -> list[str]:
        """The keys of all the objects under ``prefix``."""

    def stat(self, key: str) -> ObjectInfo: ...

    def read(self, key: str) -> bytes: ...

    def read_range(self, key: str, start: int, stop: int, version: str) -> bytes:
        """A range of an object. It is an error if the object has another version by now."""

    def write(self, key: str, pieces: Iterable[bytes], size: int) -> None:
        """Creates or replaces an object, which appears whole or not at all."""

    def write_if(self, key: str, data: bytes, version: str | None) -> bool:
        """Replaces that version of an object, or with None creates one. Returns whether it did.

        A request whose answer was lost may have been repeated, so False does not rule a write out.
        """

    def copy(self, source: str, destination: str) -> None: ...

    def delete(self, keys: Sequence[str]) -> None:
        """Deletes those of the objects that exist."""

    def tensorstore_spec(self) -> dict[str, Any]:
        """The spec with which TensorStore reads the bucket. It may hold a token, which expires."""


@dataclasses.dataclass(frozen=True)
class BucketPath:
    """An object or a folder in a bucket. A folder exists while an object is under it."""

    root: str
    parts: tuple[str, ...]
    bucket: Bucket = dataclasses.field(compare=False)

    def __str__(self) -> str:
        return "/".join((self.root, *self.parts))

    def __repr__(self) -> str:
        return f"BucketPath({str(self)!r})"

    def __truediv__(self, name: str) -> "BucketPath":
        return dataclasses.replace(self, parts=(*self.parts, *filter(None, name.split("/"))))

    @property
    def name(self) -> str:
        return self.parts[-1] if self.parts else ""

    @property
    def parent(self) -> "BucketPath":
        return dataclasses.replace(self, parts=self.parts[:-1])

    @property
    def key(self) -> str:
        return "/".join(self.parts)

    @property
    def prefix(self) -> str:
        """What the keys of the objects in this folder start with."""
        return f"{self.key}/" if self.parts else ""

    def stat(self) -> ObjectInfo:
        return self.bucket.stat(self.key)

    def version(self) -> str | None:
        """What changes whenever the object is replaced, or None if there is no such object."""
        try:
            return self.stat().version
        except FileNotFoundError:
            return None

    def is_file(self) -> bool:
        try:
            return bool(self.parts and self.stat())
        except FileNotFoundError:
            return False

    def is_dir(self) -> bool:
        return not self.parts or bool(self.bucket.keys(self.prefix, limit=1))

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def iterdir(self) -> Iterator["BucketPath"]:
        names = {key[len(self.prefix) :].rstrip("/") for key in self.bucket.children(self.prefix)}
        return (self / name for name in sorted(names) if name)

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """Does nothing, since a folder comes with its first object."""

    def read_range(self, start: int, stop: int, version: str) -> bytearray:
        """Some bytes of one version of the object. A long range is read in parallel."""
        data = bytearray(stop - start)

        def read(first: int) -> None:
            last = min(first + _PIECE_BYTES, stop)
            piece = self.bucket.read_range(self.key, first, last, version)
            if len(piece) != last - first:
                raise _replaced(str(self))
            data[first - start : last - start] = piece

        _for_each(read, range(start, stop, _PIECE_BYTES))
        return data

    def read_bytes(self) -> bytes:
        return self.bucket.read(self.key)

    def write_bytes(self, data: bytes) -> None:
        self.write_chunks([memoryview(data)], len(data))

    def write_if(self, data: bytes, version: str | None) -> bool:
        """Replaces that ``version`` of the object. Returns False if other bytes already have.

        After an error the write may yet land, but only while the object still has that version.
        """
        failure = StoreError(f"{self}: the server refuses to write it on a condition that holds.")
        for pause in _PAUSES:
            # Looking first also guards a server that ignores conditions, though not against a race.
            if self.version() != version:
                break
            try:
                if self.bucket.write_if(self.key, data, version):
                    return True
            except StoreError as error:  # obstore does not repeat a conditional write.
                failure = error
            if self.version() == version:
                time.sleep(pause)
        if self.version() == version:
            raise failure
        return self.is_file() and self.read_bytes() == data  # A try may have lost only its answer.

    def write_chunks(self, chunks: Iterable[memoryview], size: int) -> None:
        """Uploads about ``size`` bytes as they come. A failure leaves the object as it was."""
        pieces = (
            bytes(chunk[start : start + _PIECE_BYTES])
            for chunk in chunks
            for start in range(0, len(chunk), _PIECE_BYTES)
        )
        self.bucket.write(self.key, pieces, size)

    def write_file(self, file: Path) -> None:
        with file.open("rb") as stream:
            pieces = iter(functools.partial(stream.read, _PIECE_BYTES), b"")
            self.bucket.write(self.key, pieces, file.stat().st_size)

    def copy_to(self, target: "BucketPath") -> None:
        self.bucket.copy(self.key, target.key)

    def replace(self, target: "BucketPath") -> None:
        """Moves the object. The target changes in one step, and then the source is deleted."""
        self.copy_to(target)
        self.unlink()

    def unlink(self, missing_ok: bool = True) -> None:
        self.bucket.delete([self.key])

    def rmtree(self) -> None:
        """Deletes the folder with all that is under it."""
        self.bucket.delete(self.bucket.keys(self.prefix))


Location = Path | BucketPath
PathLike = str | os.PathLike[str] | BucketPath


def is_bucket_url(path: object) -> bool:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    return isinstance(text, str) and re.match("(gs|s3):/", text) is not None


def open_bucket(url: str) -> BucketPath:
    """The path that a ``gs://`` or ``s3://`` URL names, once the bucket has answered a request."""
    parsed = cloud.parse_url(url)
    bucket = _GoogleBucket(parsed.bucket) if parsed.scheme == "gs" else _S3Bucket(parsed.bucket)
    path = BucketPath(parsed.root, parsed.parts, bucket)
    try:
        bucket.keys(path.prefix, limit=1)
    except FileNotFoundError:
        raise _no_such_bucket(path.root) from None
    return path


class _GoogleBucket:
    """Cloud Storage, through Google's client.

    gcsfs, which ``etils.epath`` uses, caches listings, and goes on anonymously without credentials.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._emulator = os.environ.get("STORAGE_EMULATOR_HOST")
        try:
            from google.cloud import storage  # type: ignore[import-untyped]  # noqa: F401
        except ImportError as error:
            raise RefitError(
                f"gs://{name}: the gcs extra is missing ({error}). "
                "Install it with: pip install 'jaxrefit[gcs]'"
            ) from error

    @property
    def _bucket(self) -> Any:
        client, _ = _google_client(self._name, self._emulator, os.getpid())
        return client.bucket(self._name)

    def children(self, prefix: str) -> list[str]:
        with self._errors(prefix):
            blobs = self._bucket.list_blobs(prefix=prefix, delimiter="/")
            return [blob.name for blob in blobs] + list(blobs.prefixes)

    def keys(self, prefix: str, limit: int | None = None) -> list[str]:
        with self._errors(prefix):
            return [blob.name for blob in self._bucket.list_blobs(limit, prefix=prefix)]

    def stat(self, key: str) -> ObjectInfo:
        with self._errors(key):
            blob = self._bucket.blob(key)
            blob.reload()
            return ObjectInfo(blob.size, str(blob.generation))

    def read(self, key: str) -> bytes:
        with self._errors(key):
            return self._bucket.blob(key).download_as_bytes()

    def read_range(self, key: str, start: int, stop: int, version: str) -> bytes:
        with self._errors(key):
            return self._bucket.blob(key).download_as_bytes(
                start=start, end=stop - 1, if_generation_match=int(version), checksum=None
            )

    def write(self, key: str, pieces: Iterable[bytes], size: int) -> None:
        blob = self._bucket.blob(key)
        with self._errors(key):
            if size <= _PIECE_BYTES:
                data = b"".join(pieces)
                # If the client knows the size, it sends one MIME request and not two plain ones.
                # That pays only for a small object.
                known_size = len(data) if len(data) <= _MAX_MIME_BYTES else None
                blob.upload_from_file(io.BytesIO(data), size=known_size)
                return
            with blob.open("wb", chunk_size=_PIECE_BYTES) as upload:  # An error cancels it.
                for piece in pieces:
                    upload.write(piece)

    def write_if(self, key: str, data: bytes, version: str | None) -> bool:
        from google.api_core.exceptions import PreconditionFailed

        with self._errors(key), contextlib.suppress(PreconditionFailed):
            self._bucket.blob(key).upload_from_string(
                data, "application/octet-stream", if_generation_match=int(version or 0)
            )
            return True
        return False

    def copy(self, source: str, destination: str) -> None:
        original = self._bucket.blob(source)
        twin = self._bucket.blob(destination)
        with self._errors(source):
            token, _, _ = twin.rewrite(original)
            while token is not None:
                token, _, _ = twin.rewrite(original, token=token)

    def delete(self, keys: Sequence[str]) -> None:
        def delete_one(key: str) -> None:
            with contextlib.suppress(FileNotFoundError), self._errors(key):
                self._bucket.delete_blob(key)

        _for_each(delete_one, keys)

    def tensorstore_spec(self) -> dict[str, Any]:
        """Plain HTTP, with this client's address and token.

        TensorStore's own driver would sign in by itself, and knows fewer kinds of credentials.
        """
        from google.auth.transport.requests import Request

        headers: dict[str, str] = {}
        with self._errors(""):
            client, credentials = _google_client(self._name, self._emulator, os.getpid())
            if credentials is not None:
                credentials.before_request(Request(), "GET", client.api_endpoint, headers)
        return {
            "driver": "http",
            "base_url": f"{client.api_endpoint}/{self._name}",
            "headers": [f"{name}: {value}" for name, value in headers.items()],
            "http_request_retries": {"max_retries": 10},
        }

    @contextlib.contextmanager
    def _errors(self, key: str) -> Iterator[None]:
        from google.api_core import exceptions
        from google.auth.exceptions import GoogleAuthError
        from google.cloud.storage.exceptions import (  # type: ignore[import-untyped]
            DataCorruption,
            InvalidResponse,
        )

        url = f"gs://{self._name}/{key}"
        try:
            yield
        except RefitError:
            raise
        except exceptions.NotFound:
            raise _no_such_object(url) from None
        except (exceptions.PreconditionFailed, exceptions.RequestRangeNotSatisfiable):
            raise _replaced(url) from None
        except (exceptions.Unauthorized, exceptions.Forbidden, GoogleAuthError) as error:
            raise _denied(url, error) from error
        except (exceptions.GoogleAPIError, DataCorruption, InvalidResponse, OSError) as error:
            raise _failed(url, error) from error


@functools.cache
def _google_client(name: str, emulator: str | None, process: int) -> tuple[Any, Any]:
    """A client and its credentials.

    Signing in is slow, so it is done once. A forked child must not share the connections.
    """
    from google.cloud import storage

    credentials = None if emulator else cloud.google_credentials(f"gs://{name}")
    return storage.Client(project=None, credentials=credentials), credentials


class _S3Bucket:
    """S3 or a server like it, through obstore."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._endpoint = next(filter(None, map(os.environ.get, _S3_ENDPOINTS)), None)
        self._region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        self._store = self._open()

    def _open(self, **timeouts: Any) -> Any:
        from obstore.store import S3Store

        options: Any = {"allow_http": (self._endpoint or "").startswith("http://"), **timeouts}
        config: Any = {"endpoint": self._endpoint} if self._endpoint else {}
        with self._errors(""):
            return S3Store(self._name, config=config, client_options=options)

    def children(self, prefix: str) -> list[str]:
        with self._errors(prefix):
            found = self._store.list_with_delimiter(prefix)
            return [entry["path"] for entry in found["objects"]] + list(found["common_prefixes"])

    def keys(self, prefix: str, limit: int | None = None) -> list[str]:
        with self._errors(prefix):
            listing = self._store.list(prefix, chunk_size=limit or 1000)
            entries: Any = listing.collect() if limit is None else next(iter(listing), [])
            return [entry["path"] for entry in entries]

    def stat(self, key: str) -> ObjectInfo:
        with self._errors(key):
            found = self._store.head(key)
            return ObjectInfo(found["size"], found["e_tag"] or "*")

    def read(self, key: str) -> bytes:
        with self._errors(key):
            return bytes(self._store.get(key).bytes())

    def read_range(self, key: str, start: int, stop: int, version: str) -> bytes:
        with self._errors(key):
            response = self._store.get(key, options={"range": (start, stop), "if_match": version})
            return bytes(response.bytes())

    def write(self, key: str, pieces: Iterable[bytes], size: int) -> None:
        from obstore import open_writer

        with self._errors(key):
            if size <= _PIECE_BYTES:
                self._store.put(key, b"".join(pieces), use_multipart=False)
                return
            upload = open_writer(self._store, key, buffer_size=_PIECE_BYTES, max_concurrency=4)
            for piece in pieces:
                upload.write(piece)
            upload.close()  # Only this creates the object, so an error must not lead here.

    def write_if(self, key: str, data: bytes, version: str | None) -> bool:
        from obstore import exceptions

        mode = "create" if version is None else {"e_tag": version}
        refusals = (exceptions.AlreadyExistsError, exceptions.PreconditionError)
        with self._errors(key), contextlib.suppress(*refusals):
            self._store.put(key, data, mode=mode, use_multipart=False)
            return True
        return False

    def copy(self, source: str, destination: str) -> None:
        size, version = self.stat(source)
        if size <= _MAX_S3_COPY_BYTES:
            with self._errors(source):
                self._open(**_S3_COPY_TIMEOUTS).copy(source, destination)
            return
        pieces = (
            self.read_range(source, start, min(start + _PIECE_BYTES, size), version)
            for start in range(0, size, _PIECE_BYTES)
        )
        self.write(destination, pieces, size)

    def delete(self, keys: Sequence[str]) -> None:
        if keys:
            with self._errors(keys[0]):
                self._store.delete(list(keys))

    def tensorstore_spec(self) -> dict[str, Any]:
        spec = {"driver": "s3", "bucket": self._name, "s3_request_retries": {"max_retries": 10}}
        if self._endpoint:
            return spec | {"endpoint": self._endpoint, "aws_region": self._region or "us-east-1"}
        return spec | ({"aws_region": self._region} if self._region else {})

    @contextlib.contextmanager
    def _errors(self, key: str) -> Iterator[None]:
        from obstore import exceptions

        url = f"s3://{self._name}/{key}"
        cloud.refuse_if_forked(url)
        try:
            yield
        except RefitError:
            raise
        except FileNotFoundError:
            raise _no_such_object(url) from None
        except exceptions.PreconditionError:
            raise _replaced(url) from None
        except (exceptions.BaseError, OSError, ValueError) as error:
            # For a listing, obstore gives these causes only as text.
            if "NoSuchBucket" in str(error):
                raise _no_such_bucket(f"s3://{self._name}") from error
            if "/latest/api/token" in str(error):  # The last place that it looks for credentials.
                raise StoreError(
                    f"{url}: found no AWS credentials. Set AWS_ACCESS_KEY_ID and "
                    "AWS_SECRET_ACCESS_KEY, or run on a machine that has a role."
                ) from error
            if re.search("401 Unauthorized|403 Forbidden", str(error)):
                raise _denied(url, error) from error
            raise _failed(url, error) from error


def _for_each(function: Callable[[Any], None], items: Sequence[Any]) -> None:
    """Calls ``function`` on each item, several at a time."""
    list(in_parallel(((1, functools.partial(function, item)) for item in items), _REQUESTS))


def _no_such_bucket(root: str) -> StoreError:
    return StoreError(f"{root}: the bucket does not exist. Check its name, or create it.")


def _no_such_object(url: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "No such object", url)


def _replaced(url: str) -> StoreError:
    return StoreError(f"{url} was replaced while it was being read. Make the same call again.")


def _denied(url: str, error: Exception) -> StoreError:
    return StoreError(
        f"{url}: access was denied. Check that the credentials are valid, and that they may list, "
        f"read and write objects in this bucket. The server said: {_first_line(error)}"
    )


def _failed(url: str, error: Exception) -> StoreError:
    return StoreError(f"{url}: the request failed: {_first_line(error)}")


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:500]
