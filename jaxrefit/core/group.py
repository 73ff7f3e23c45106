"""The processes that hold some weights, and how they agree and fail together.

They talk through the key-value service of ``jax.distributed``. Unlike a collective, that has
timeouts, compiles nothing, and is safe on a background thread while a train step runs.
"""

import atexit
import contextlib
import itertools
import json
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import xxhash

from jaxrefit.core import errors
from jaxrefit.core.errors import InputError, PeerError, RefitError, is_finite, shown

T = TypeVar("T")
Codec = tuple[Callable[[T], Any], Callable[[Any], T]]  # To JSON values, and back.

# What an error calls the value with which processes check that they hold the same weights.
PLACEMENT = "The fingerprint of the weights' paths, shapes, dtypes and shardings"

DEFAULT_TIMEOUT = 600.0
MAX_SILENCE = 30.0  # Seconds without a heartbeat. jax.distributed ends the program after 50 to 100.

_BEAT_SECONDS = 1.0
_HEARTBEATS = "jaxrefit/heartbeats/"

_AS_IT_IS: Codec[Any] = (lambda value: value, lambda value: value)
_TRAVELLING = (
    errors.CorruptError,
    errors.InputError,
    errors.MismatchError,
    errors.StoreError,
    errors.SupersededError,
)
_serials: dict[str, Iterator[int]] = defaultdict(itertools.count)


class _Heartbeats:
    """Tells a process that has died from one that is slow.

    From its first group until it exits, each process counts up under a key of its own.
    """

    def __init__(self, client: Any, me: int) -> None:
        self._client, self._key = client, f"{_HEARTBEATS}{me}"
        self._seen: dict[int, tuple[str, float]] = {}  # Each count, and when it was first read.
        self._given_up: dict[int, str] = {}
        self._exiting = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="jaxrefit-heartbeat", daemon=True)
        self._thread.start()
        atexit.register(self._stop)

    def silences(self) -> dict[int, float]:
        """For each process that has a heartbeat, the seconds for which it has been seen stopped."""
        now, counts = time.monotonic(), self._counts()
        for process, count in counts.items():
            if self._seen.get(process, ("", now))[0] != count:
                self._seen[process] = count, now
        return {process: now - self._seen[process][1] for process in counts}

    def give_up_on(self, process: int) -> None:
        self._given_up[process] = self._seen[process][0]

    def has_lost_a_process(self) -> bool:
        """Whether a process that was given up on has not been heard from since."""
        return bool(self._given_up and self._given_up.items() & self._counts().items())

    def _counts(self) -> dict[int, str]:
        pairs = self._client.key_value_dir_get(_HEARTBEATS)
        return {int(key.rpartition("/")[2]): count for key, count in pairs}

    def _beat(self) -> None:
        with contextlib.suppress(RuntimeError):  # The service has been shut down.
            for count in itertools.count():
                self._client.key_value_set(self._key, str(count), True)
                if self._exiting.wait(_BEAT_SECONDS):
                    self._client.key_value_delete(self._key)  # An orderly exit is not a death.
                    return

    def _stop(self) -> None:
        self._exiting.set()
        self._thread.join(MAX_SILENCE)


_heartbeats: dict[Any, _Heartbeats] = {}  # By the client of the key-value service.


def has_lost_a_process() -> bool:
    """Whether a group has found that another process of the program is dead."""
    with contextlib.suppress(RuntimeError):
        return any(heartbeats.has_lost_a_process() for heartbeats in _heartbeats.values())
    return False


class Group:
    """Processes that make the same calls in the same order. The first of them is the *leader*.

    A call is ``begin``, and then steps of ``run_on_leader`` under ``reporting``. It ends with a
    step, so that there is always one left in which to hear of a failure; ``call`` does all three.
    With no ``processes`` the group is this process *alone*, and sends nothing.
    ``arrays.shares.join`` makes the other kind.
    """

    def __init__(
        self,
        purpose: str = "",
        timeout: float = DEFAULT_TIMEOUT,
        processes: Sequence[int] = (),
        client: Any = None,
        me: int = 0,
    ) -> None:
        self.processes, self.alone = tuple(processes), not processes
        self._purpose, self._timeout = purpose, check_timeout(timeout)
        self.is_leader = self.alone or me == processes[0]
        self.me = me
        self._call = self._step = self._cleared = 0
        self._scope = ""
        if processes:
            self._client = client
            if client not in _heartbeats:
                _heartbeats[client] = _Heartbeats(client, me)
            name = f"{purpose}-{xxhash.xxh3_64_hexdigest(repr(self.processes).encode())}"
            self._root = f"jaxrefit/{name}/{next(_serials[name])}"

    def joined(self, processes: Sequence[int], client: Any, me: int) -> "Group":
        """A group of ``processes`` with this one's purpose and timeout."""
        return Group(self._purpose, self._timeout, processes, client, me)

    def begin(self) -> None:
        self._call, self._step = self._call + 1, 0

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Makes an error raised here come out of the other processes' next step too."""
        try:
            yield
        except BaseException as error:
            if not self.alone:
                self._report(error)
            raise

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        """A whole call. An error that the block raises in any process comes out of all of them."""

        def clear(_: list[None]) -> None:
            if not self.alone:
                with self._errors("The coordinator of jax.distributed did not answer"):
                    self._client.key_value_delete(f"{self._root}/{self._call}/")

        self.begin()
        with self.reporting():
            yield
            self.run_on_leader("end", None, clear, after_long_work=True)

    def gather(self, what: str, value: Any = None, *, after_long_work: bool = False) -> list[Any]:
        """A step that gives everyone's JSON ``value`` to everyone, ordered by process."""
        return self.run_on_leader(what, value, list, after_long_work=after_long_work)

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Steps that may fail without ending the call. All processes go on from the same step.

        A process may fail after the last of them, so the next step should compare outcomes.
        """
        scope, step = self._scope, self._step
        self._scope, self._step = f"{scope}{step}.", 0
        try:
            with self.reporting():
                yield
        finally:
            self._scope, self._step = scope, step + 1

    def run_on_leader(
        self,
        what: str,
        value: Any,
        choose: Callable[[list[Any]], T],
        codec: Codec[T] = _AS_IT_IS,
        *,
        after_long_work: bool = False,
    ) -> T:
        """The leader calls ``choose`` with everyone's JSON ``value``, and all get its result.

        With ``after_long_work``, the timeout does not apply to a process that has a heartbeat.
        """
        if self.alone:
            return choose([value])
        leader, *others = self.processes
        if self.me != leader:
            self._post({"what": what, "value": value})
            try:  # The leader may first wait out the slowest process, and then has its own work.
                deadline = time.monotonic() + 2 * self._timeout
                return codec[1](self._receive(leader, what, deadline, after_long_work))
            except PeerError as error:
                self._report(error)  # In place of the value, or a late leader would succeed alone.
                raise
            finally:
                self._step += 1
        deadline = time.monotonic() + self._timeout
        values = [self._receive(process, what, deadline, after_long_work) for process in others]
        result = choose([value, *values])
        self._post({"what": what, "value": codec[0](result)})
        self._step += 1
        with self._errors("The coordinator of jax.distributed did not answer"):
            while self._cleared < self._call:  # Everyone is past the earlier calls.
                self._client.key_value_delete(f"{self._root}/{self._cleared}/")
                self._cleared += 1
        return result

    def total(self, what: str, array: np.ndarray) -> np.ndarray:
        """The sum of everyone's integer array, which wraps around."""

        def load(text: str) -> np.ndarray:
            return np.frombuffer(bytes.fromhex(text), array.dtype).reshape(array.shape)

        def add(texts: list[str]) -> str:
            return np.sum([load(text) for text in texts], axis=0, dtype=array.dtype).tobytes().hex()

        return array if self.alone else load(self.run_on_leader(what, array.tobytes().hex(), add))

    def same(self, what: str, values: Sequence[T]) -> T:
        """For ``choose``: the value that every process must have given."""
        for process, value in zip(self.processes, values, strict=False):
            if value != values[0]:
                raise InputError(
                    f"{what}: expected the same in every process, found {values[0]} in process "
                    f"{self.processes[0]} and {value} in process {process}."
                )
        return values[0]

    def describe(self, error: BaseException) -> list[str]:
        """An error as JSON, for ``deserialize_error``."""
        text = str(error) if isinstance(error, RefitError) else repr(error)
        if not self.alone and not text.startswith("In process "):
            text = f"In process {self.me}: {text}"
        return [type(error).__name__, text]

    def _key(self, process: int) -> str:
        return f"{self._root}/{self._call}/{self._scope}{self._step}/{process}"

    def _post(self, message: dict[str, Any]) -> None:
        with self._errors("The coordinator of jax.distributed did not answer"):
            self._client.key_value_set(self._key(self.me), json.dumps(message), True)

    def _report(self, error: BaseException) -> None:
        with contextlib.suppress(PeerError):
            self._post({"error": self.describe(error)})

    def _wait_for(self, process: int, what: str, deadline: float, is_patient: bool) -> str:
        """The message that ``process`` posts for this step."""
        is_leader, heartbeats = self.me == self.processes[0], _heartbeats[self._client]
        watched = self.processes[1:] if is_leader else [process]
        with self._errors(f"Process {process} did not reach the stage {what!r} in time"):
            while True:
                try:
                    return self._client.blocking_key_value_get(self._key(process), 1000)
                except RuntimeError as error:
                    if "DEADLINE_EXCEEDED" not in str(error):
                        raise
                    silences = heartbeats.silences()
                    for other in watched:
                        if silences.get(other, 0) > min(MAX_SILENCE, max(self._timeout, 3)):
                            heartbeats.give_up_on(other)
                            raise PeerError(
                                f"Process {other} did not reach the stage {what!r} in time: it has "
                                f"given no sign of life for {silences[other]:.0f} seconds, and has "
                                "probably died. Restart all the processes."
                            ) from None
                    if is_patient and process in silences:
                        deadline = time.monotonic() + self._timeout
                    elif time.monotonic() > deadline:
                        raise

    def _receive(self, process: int, what: str, deadline: float, is_patient: bool) -> Any:
        message = json.loads(self._wait_for(process, what, deadline, is_patient))
        if "error" in message:
            raise deserialize_error(message["error"])
        if message["what"] != what:
            raise PeerError(
                f"Process {process} is at the stage {message['what']!r}, and process {self.me} at "
                f"{what!r}. Make the same calls in every process, in the same order."
            )
        return message["value"]

    @contextlib.contextmanager
    def _errors(self, problem: str) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise PeerError(
                f"{problem}. Every process that holds the weights must make this call, within "
                f"peer_timeout={self._timeout:g} seconds of the others."
            ) from error


def deserialize_error(description: Sequence[str]) -> RefitError:
    """The error of another process, in the same class where callers tell classes apart."""
    name, text = description
    return next((kind for kind in _TRAVELLING if kind.__name__ == name), PeerError)(text)


def check_timeout(seconds: Any) -> float:
    if not (is_finite(seconds) and 0 < seconds <= 1e9):
        raise InputError(
            f"peer_timeout: expected seconds, above 0 and up to 1e9, found {shown(seconds)}."
        )
    return float(seconds)
