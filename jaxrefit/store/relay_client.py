"""Requests to a Redis or Valkey server, which end in time and reach the node that can answer."""

import logging
import math
import re
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from jaxrefit.core.errors import InputError, StoreError
from jaxrefit.core.threads import Job

logger = logging.getLogger(__name__)

T = TypeVar("T")
Redis = Any  # The client's annotations leave every answer open.

_SCHEMES = {
    "redis": "redis",
    "rediss": "rediss",
    "valkey": "redis",
    "valkeys": "rediss",
    "unix": "unix",
}
_SETTINGS = {"max_bytes": 2**28, "max_age": 300.0, "lease": 6.0, "timeout": 1.0}
_QUIET_SECONDS = 60.0  # A problem is logged only if there was none for this long.
_MOST_HOPS = 8  # From a replica up to its primary, or between the nodes of a cluster.
_SLOT_AND_NODE = re.compile(r"\b\d+ (\S*):(\d+)")


def key_of(kind: str, name: str) -> str:
    """A cluster keeps all keys with the same text in braces on one node, as a transaction needs."""
    return f"jaxrefit:{kind}:{name}{{jaxrefit}}"


_PRIMARY_KEY = key_of("primary", "address")


class RelayClient:
    """One end's connection to the relay. Any thread may use it.

    Attributes:
        name: Its URL without the credentials, for logs and errors.
        settings: The numbers in the URL's query, or their defaults.
    """

    def __init__(self, url: str) -> None:
        try:
            import redis
        except ImportError:
            raise InputError(
                "relay= needs the redis client. Install it with: pip install 'jaxrefit[relay]'"
            ) from None
        self._errors = redis.exceptions
        self._redis = redis
        address, self.name, self.settings = _parse(url)
        self._timeout = self.settings["timeout"]
        try:
            self._entry: Redis = redis.Redis.from_url(
                address,
                protocol=2,
                max_connections=1024,
                socket_connect_timeout=self._timeout,
                socket_timeout=self._timeout + 10,
            )
            self._entry.connection_pool.make_connection()  # It checks options, and sends nothing.
        except (TypeError, ValueError, redis.RedisError):
            raise InputError(
                f"relay: the URL of {self.name} has an option that is unknown or malformed. "
                f"It takes {', '.join(_SETTINGS)} and the options of the redis client."
            ) from None

        # Both begin as the node that the URL names, and move on when that sends them elsewhere.
        self._nodes = {"read": self._entry, "write": self._entry}
        self._lock = threading.Lock()
        self._is_down = False
        self._probe: Job[None] | None = None
        self._last_probe = -math.inf
        self._last_problem = -math.inf

    def close(self) -> None:
        for node in (self._entry, *self._nodes.values()):
            node.connection_pool.disconnect()

    def read(self, request: Callable[[Redis], T], extra_seconds: float = 0) -> T | None:
        """A request's answer, or None. While the relay is down, nobody waits for it."""
        return self._unless_down("read", request, extra_seconds)

    def write(self, queue: Callable[[Redis], object], extra_seconds: float = 0) -> None:
        """Runs the commands that ``queue`` adds, as one transaction, unless the relay is down."""

        def transact(node: Redis) -> None:
            commands = node.pipeline(transaction=True)
            queue(commands)
            commands.execute()

        self._unless_down("write", transact, extra_seconds)

    def demand(self, request: Callable[[Redis], T], subject: str) -> T:
        """``read``, for what only the relay knows. It raises a ``StoreError`` if that fails."""
        try:
            return self._send("read", request, self._timeout)
        except (self._errors.RedisError, OSError) as error:
            self._start_again()
            failure = StoreError(
                f"Could not ask the relay {self.name} for {subject}: {self._describe(error)}. "
                "Check the relay, then make the same call again."
            )
            refusals = (self._errors.AuthenticationError, self._errors.NoPermissionError)
            # The client's own error is left out, since it may repeat the password.
            raise failure from PermissionError() if isinstance(error, refusals) else None

    def leave_address(self, commands: Redis, milliseconds: int) -> None:
        """Within ``write``: records the primary's address, for users who may not ask a replica."""
        options = commands.connection_pool.connection_kwargs
        if "host" in options:
            address = f"{options['host']}:{options.get('port', 6379)}"
            commands.set(_PRIMARY_KEY, address, px=milliseconds)

    def complain(self, problem: str, *, fall_back: bool = True) -> None:
        """Logs the first of a series of problems."""
        with self._lock:
            now = time.monotonic()
            is_first = now > self._last_problem + _QUIET_SECONDS
            self._last_problem = now
        if is_first:
            outcome = ". The store is used meanwhile." if fall_back else ""
            logger.warning("The relay %s %s%s", self.name, problem, outcome)

    def _unless_down(
        self, kind: str, request: Callable[[Redis], T], extra_seconds: float
    ) -> T | None:
        if self._is_down:
            self._start_probe()
            return None
        try:
            return self._send(kind, request, self._timeout + extra_seconds)
        except self._errors.ResponseError as error:
            self.complain(f"refused a request: {self._describe(error)}")
        except Exception as error:  # A server that is no relay can provoke any error in the client.
            self._is_down = True
            self._start_again()
            self.complain(f"is down or slow: {self._describe(error)}")
        return None

    def _send(self, kind: str, request: Callable[[Redis], T], seconds: float) -> T:
        def follow_redirections() -> T:
            for _ in range(_MOST_HOPS):
                node = self._nodes[kind]
                try:
                    return request(node)
                except self._errors.ReadOnlyError:
                    self._nodes[kind] = self._parent_of(node)
                except self._errors.ResponseError as error:
                    # Older clients have no class for this answer of a cluster.
                    if not (isinstance(error, self._errors.MovedError) or "MOVED " in str(error)):
                        raise
                    self._nodes[kind] = self._move(node, *_SLOT_AND_NODE.findall(str(error))[-1])
            raise self._errors.ResponseError("no primary was found. Pass the primary's URL")

        # A socket's timeout covers neither the lookup of a name nor an answer that trickles in.
        try:
            return Job(follow_redirections, daemon=True).result(seconds)
        except TimeoutError:
            raise TimeoutError(f"no answer in {seconds:.1f} seconds") from None

    def _parent_of(self, replica: Redis) -> Redis:
        try:
            role, *details = replica.role()
        except self._errors.ResponseError:  # Managed services often forbid or remove that command.
            host, _, port = (replica.get(_PRIMARY_KEY) or b"").decode().rpartition(":")
            return self._move(replica, host, port) if host else replica
        if role == b"master":
            return replica
        return self._move(replica, details[0].decode(), details[1])

    def _move(self, node: Redis, host: str, port: int | str) -> Redis:
        """A client like ``node`` for another address. An empty host is that of ``node``."""
        pool = node.connection_pool
        options = dict(pool.connection_kwargs)
        kind = self._redis.Connection if options.pop("path", None) else pool.connection_class
        options["port"] = int(port)
        if host:
            options["host"] = host
        if node is not self._entry:
            pool.disconnect(inuse_connections=False)
        return self._redis.Redis(connection_pool=type(pool)(connection_class=kind, **options))

    def _start_again(self) -> None:
        """After a failover, only the node that the URL names can tell where to go."""
        moved = self._nodes
        self._nodes = {"read": self._entry, "write": self._entry}
        for node in moved.values():
            if node is not self._entry:
                node.connection_pool.disconnect(inuse_connections=False)

    def _start_probe(self) -> None:
        def probe() -> None:
            self._send("read", lambda node: node.ping(), self._timeout)
            self._is_down = False
            logger.info("The relay %s answers again.", self.name)

        pause = min(self.settings["lease"] / 3, self._timeout) / 2
        with self._lock:
            now = time.monotonic()
            self._last_problem = now
            if now > self._last_probe + pause and (self._probe is None or self._probe.done()):
                self._probe = Job(probe, daemon=True)
                self._last_probe = now

    def _describe(self, error: Exception) -> str:
        """An error's text, without the password, which a server may repeat in its answer."""
        text = str(error)
        password = self._entry.connection_pool.connection_kwargs.get("password")
        return (text.replace(password, "***") if password else text)[:200].rstrip(".")


def _parse(url: str) -> tuple[str, str, dict[str, float]]:
    """The client's URL, a name that is safe to show, and the settings in the query."""
    try:
        parts = urlsplit(url if isinstance(url, str) else "")
        port = parts.port
        # An unescaped / ? or # cuts a password short, and the rest would be taken for the path.
        is_sound = "@" not in parts.path + parts.query + parts.fragment
        is_sound &= bool(parts.path if parts.scheme == "unix" else parts.hostname)
    except ValueError:
        is_sound = False
    if not is_sound or parts.scheme not in _SCHEMES:
        raise InputError(  # The URL may hold a password, so it is not repeated.
            "relay: expected a redis://, rediss://, valkey://, valkeys:// or unix:// URL, such as "
            "redis://:password@host:6379. Percent-encode any of / ? # @ in the password."
        )
    host = (parts.hostname or "") + (f":{port}" if port else "")
    name = f"{parts.scheme}://{host}{unquote(parts.path)}"
    query, settings = dict(parse_qsl(parts.query)), dict(_SETTINGS)
    for key in _SETTINGS.keys() & query.keys():
        try:
            settings[key] = float(query.pop(key))
        except ValueError:
            settings[key] = math.nan
        if not 0 < settings[key] <= (2**50 if key == "max_bytes" else 10**6):
            unit = "bytes" if key == "max_bytes" else "seconds, up to a million"
            raise InputError(f"relay: expected {key} to be a positive number of {unit}, in {name}.")
    address = f"{_SCHEMES[parts.scheme]}://{parts.netloc}{parts.path}?{urlencode(query)}"
    return address, name, settings
