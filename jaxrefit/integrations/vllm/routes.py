"""Calls to the HTTP routes of a running ``vllm serve``. They need neither vLLM nor JAX."""

import contextlib
import http.client
import json
import os
import socket
import urllib.error
import urllib.request
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import msgspec

from jaxrefit.core.errors import InputError, RefitError

_SETUP = (
    "Start vLLM with VLLM_SERVER_DEV_MODE=1 and --weight-transfer-config "
    """'{"backend": "jaxrefit"}', in an environment that has jaxrefit."""
)


class Rank(msgspec.Struct):
    """One rank's answer to ``jaxrefit_status``.

    Attributes:
        whole: Whether its parameters are those of one version, or of its checkpoint.
        instance: Changes when the server restarts.
        non_finite: How many of the server's weights are NaN or infinite.
        asleep: vLLM's tags for the memory that is unmapped.
        sleeps: How often it has gone to sleep, which makes it leave the fleet.
        updating: Whether an update has begun and not ended.
        keeper: Whether it stages for its host. The fields about staging are only a keeper's.
        sees_all_engines: False if other servers have some of the data-parallel engines.
    """

    connected: bool
    version: int | None
    checksum: str | None
    whole: bool
    staging: bool
    staged: int | None
    staged_checksum: str | None
    error: str | None
    instance: str = ""
    non_finite: int = 0
    asleep: list[str] = []
    sleeps: int = 0
    updating: bool = False
    keeper: bool = True
    sees_all_engines: bool = False
    last_pull: dict[str, float] | None = None


class Refused(RefitError):
    """An answer with an error status."""


class Asleep(RefitError):
    """The server is asleep, or someone else has paused it, and so it is left alone."""


class Routes:
    """One server's routes.

    Args:
        address: Such as ``http://127.0.0.1:8000``.
        timeout: The seconds that one request may take.
    """

    def __init__(self, address: str, timeout: float) -> None:
        self.address = _checked_address(address)
        self._timeout = timeout

    @property
    def name(self) -> str:
        """Its name in the fleet. Every host has the same loopback address, so that needs more."""
        parts = urlsplit(self.address)
        host = parts.hostname or ""
        if host in ("localhost", "::1", "::", "0.0.0.0") or host.startswith("127."):
            return f"{socket.gethostname()}/{parts.netloc}{parts.path}"
        return self.address

    def call(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        """A GET, or with a body a POST, whose answer is JSON."""
        content, _ = self.request(path, body)
        try:
            return json.loads(content)
        except ValueError:
            raise RefitError(f"{path}: expected JSON, found {content[:80]!r}.") from None

    def request(
        self, path: str, body: Mapping[str, Any] | None = None
    ) -> tuple[bytes, http.client.HTTPMessage]:
        """The content and the headers of an answer."""
        headers = {"Content-Type": "application/json"}
        if os.environ.get("VLLM_API_KEY"):
            headers["Authorization"] = f"Bearer {os.environ['VLLM_API_KEY']}"
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.address + path, data, headers)
        try:
            with urllib.request.urlopen(request, timeout=self._timeout) as response:
                return response.read(), response.headers
        except urllib.error.HTTPError as error:
            with error:
                raise Refused(f"{path} answered {error.code}: {_message(error.read())}") from None
        except (OSError, http.client.HTTPException, ValueError) as error:
            raise RefitError(f"{path} gave no answer: {error}.") from None

    def tell_ranks(self, call: str, **keywords: Any) -> Any:
        """Makes one of the backend's calls on every rank."""
        return self.call("/collective_rpc", {"method": f"jaxrefit_{call}", "kwargs": keywords})

    def ranks(self, *, verify: bool = False) -> list[Rank]:
        """Each rank's status. With ``verify``, each first reads all its weights."""
        try:
            answer = self.tell_ranks("status", verify=verify)
            return msgspec.convert(answer, _Statuses).results
        except (Refused, msgspec.ValidationError) as error:
            raise RefitError(f"{error}\n{_SETUP}") from None


class _Statuses(msgspec.Struct):
    results: list[Rank]


def _message(body: bytes) -> str:
    """The text of vLLM's error, or else the start of the answer."""
    try:
        return str(json.loads(body)["error"]["message"])
    except (LookupError, TypeError, ValueError):
        return body[:300].decode(errors="replace")


def _checked_address(address: str) -> str:
    """The root of a server's routes, from an address with or without its scheme or ``/v1``."""
    url = address if "://" in address else f"http://{address}"
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url.rstrip("/").removesuffix("/v1")
    raise InputError(f"--server: expected an address like http://host:8000, found {address!r}.")
