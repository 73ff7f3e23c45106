"""What stores and checkpoints share on their way to a bucket: URLs, signing in, and forks."""

import datetime
import os
import re
from typing import Any, NamedTuple

from jaxrefit.core.errors import InputError, StoreError

_URL = re.compile(r"(gs|s3|az)://([\w.-]+(?:@[\w.-]+)?)(/.*)?", re.ASCII | re.DOTALL)
_GOOGLE_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]

_obstore_process: int | None = None  # The process in which obstore has started its threads.


class BucketUrl(NamedTuple):
    """``parts`` are the names between the slashes, as they were typed. Nothing is unescaped."""

    scheme: str
    bucket: str
    parts: tuple[str, ...]

    @property
    def root(self) -> str:
        return f"{self.scheme}://{self.bucket}"


def parse_url(url: str) -> BucketUrl:
    """Splits a ``gs://``, ``s3://`` or ``az://`` URL."""
    match = _URL.fullmatch(url)
    if match and url.isprintable():
        scheme, bucket, key = match.groups("")
        parts = tuple(filter(None, key.split("/")))
        has_user = "@" in bucket and scheme != "az"  # Azure has container@account.
        if not has_user and not {".", ".."} & {bucket, *parts}:
            return BucketUrl(scheme, bucket, parts)
    raise InputError(
        "Expected a URL such as gs://bucket/run, with no credentials and no . or .. in it, found "
        f"{without_secrets(url)!r}. Pass it as a string: pathlib.Path drops a slash."
    )


def without_secrets(url: str) -> str:
    """The URL less its user, password and query, for a message about one that is refused."""
    return re.sub(r"(?<=:/)(/?).*@|\?.*", r"\1", url, flags=re.DOTALL)


def refuse_if_forked(name: str) -> None:
    """Call this before each request that obstore sends.

    A forked child inherits obstore's event loop without its threads. A request there never ends,
    and can crash the parent, which shares the loop's descriptors.
    """
    global _obstore_process
    if _obstore_process is None:
        _obstore_process = os.getpid()
    if _obstore_process != os.getpid():
        raise InputError(
            f"{name}: this process was forked from one that had used a bucket, and the client "
            'does not survive a fork. Start it with multiprocessing.get_context("spawn"), or fork '
            "before the first request."
        )


def google_credentials(name: str) -> Any:
    """The application default credentials, of any kind that Google's own library knows."""
    import google.auth
    from google.auth.credentials import with_scopes_if_required
    from google.auth.exceptions import DefaultCredentialsError

    try:
        # If it were given the scopes here, it would also ask a server for the project's name.
        credentials, _ = google.auth.default()
    except DefaultCredentialsError as error:
        raise StoreError(
            f"{name}: found no Google Cloud credentials. Run `gcloud auth application-default "
            f"login`, or set GOOGLE_APPLICATION_CREDENTIALS to a file of them. Google said: {error}"
        ) from error
    return with_scopes_if_required(credentials, _GOOGLE_SCOPES)


class GoogleTokens:
    """A ``credential_provider`` for obstore, which itself reads only two kinds of Google's files.

    It looks for credentials at the first request. A failure that may pass is a ``ConnectionError``.
    """

    # obstore asks again this long before a token expires. Google's hosts renew it no sooner.
    refresh_threshold = datetime.timedelta(minutes=3)

    def __init__(self, name: str) -> None:
        self._name = name
        self._credentials: Any = None

    def __call__(self) -> dict[str, Any]:
        from google.auth.exceptions import GoogleAuthError, TransportError
        from google.auth.transport.requests import Request

        if self._credentials is None:
            self._credentials = google_credentials(self._name)
        try:
            self._credentials.refresh(Request())
        except GoogleAuthError as error:
            if error.retryable or isinstance(error, TransportError):
                raise ConnectionError(error) from error
            raise
        expiry = self._credentials.expiry  # It is in UTC, but does not say so.
        return {
            "token": self._credentials.token,
            "expires_at": expiry and expiry.replace(tzinfo=datetime.UTC),
        }
