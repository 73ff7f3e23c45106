"""The backend of a store in a bucket, which obstore reaches."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast
from urllib.parse import quote

import obstore
from obstore import exceptions
from obstore.store import AzureStore, GCSStore, LocalStore, MemoryStore, S3Store, from_url

from jaxrefit.core.errors import InputError
from jaxrefit.core.threads import in_parallel
from jaxrefit.files import cloud
from jaxrefit.store.protocol import Backend, Buffer, Retries

ObjectStore = S3Store | GCSStore | AzureStore | LocalStore | MemoryStore

# With one of these, as an option or in the environment, obstore signs in to Google by itself.
_OBSTORE_SIGN_IN = re.compile("(google_)?(service_account|bearer_token)", re.IGNORECASE)
_UNIT_SECONDS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
NOT_FOUND = (FileNotFoundError, IsADirectoryError, exceptions.NotFoundError)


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
            with contextlib.suppress(*NOT_FOUND):
                obstore.delete(self._store, key)

        try:
            obstore.delete(self._store, keys)
        except NOT_FOUND:  # GCS and Azure refuse an absent key, and obstore then stops.
            list(in_parallel([(0, functools.partial(delete_one, key)) for key in keys], 0))


def _seconds(duration: str) -> float:
    """The whole seconds of a duration as obstore writes or reads it, such as ``1h 30m``."""
    terms = re.findall(r"([\d.]+) *(?!ms|milli)([dhms])", duration)
    return sum(float(count) * _UNIT_SECONDS[unit] for count, unit in terms)


def open_bucket(url: str, options: Mapping[str, Any]) -> Backend:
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
        raise InputError(f"Could not open {name}: {first_line(error)}{advice}") from error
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


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]  # obstore appends a dump of its Rust error.
