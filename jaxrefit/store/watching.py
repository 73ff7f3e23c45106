"""Looking out for a store's new versions, through its relay or by polling."""

import contextlib
import functools
import logging
import math
import time
from numbers import Real
from typing import Any, NamedTuple

from jaxrefit.core.errors import CorruptError, InputError, StoreError, shown
from jaxrefit.core.threads import Job
from jaxrefit.store.backends import is_permanent
from jaxrefit.store.chain import Chain
from jaxrefit.store.records import Manifest
from jaxrefit.store.relay import News, Relay

logger = logging.getLogger(__name__)

GRACE_SECONDS = 1.0  # A store that takes longer to answer a poll is not waited for again.
_LONGEST_BLOCK = 1.0  # The other processes of a subscriber hear from the first this often.
_LONGEST_PAUSE = 2.0


class _Answer(NamedTuple):
    """The new version if there is one, the manifest after the held one if it was read, and when."""

    head: int | None
    following: Manifest | None
    time: float


class _Poll(NamedTuple):
    held: Manifest | None
    is_announced: bool
    started: float
    job: Job[_Answer]


class Watcher:
    """Looks out for new versions. The store is asked on another thread, so it can hold up no one.

    Only the store says that a version exists. The relay says when to ask.

    Attributes:
        head: The last new version that was seen.
        following: The store's manifest of the version that the relay last announced as the next.
    """

    def __init__(self, chain: Chain, relay: Relay | None) -> None:
        self._chain, self._relay = chain, relay
        self.head: int | None = None
        self.following: Manifest | None = None
        self._announced: frozenset[str] = frozenset()  # What the store was last asked about.
        # A publisher that vouches for the held version may be that of a copy of this store. So
        # the store is polled until it has had a version that the relay announced.
        self._trusts_relay = False
        self._poll: _Poll | None = None
        self._quiet_since, self._answered = time.monotonic(), -math.inf
        self._is_slow = self._has_warned = False
        self._rolled_back_from: Manifest | None = None

    def note(self, version: int) -> None:
        if version != self.head:
            self.head, self._quiet_since = version, time.monotonic()

    def warn_of_rollback(self, held: Manifest) -> None:
        if self._rolled_back_from is not held:
            self._rolled_back_from = held
            logger.warning(
                "%s was cleared or restored. It no longer has the version %d that this subscriber "
                "holds, so version numbers may repeat.",
                self._chain.name,
                held.version,
            )

    def poll(self, held: Manifest | None, deadline: float) -> tuple[int | None, float]:
        """A version that is new to ``held`` or None, and how long to pause before the next poll."""
        return self._look(held, deadline, is_patient=True)

    def peek(self, held: Manifest | None, deadline: float) -> tuple[int | None, float]:
        """``poll``, for a caller that neither waits for the store nor pauses between calls."""
        return self._look(held, deadline, is_patient=False)

    def _look(
        self, held: Manifest | None, deadline: float, is_patient: bool
    ) -> tuple[int | None, float]:
        until = min(deadline, time.monotonic() + _LONGEST_BLOCK)
        news = News()
        if self._relay is not None and held is not None:
            news = self._relay.news(held, until - time.monotonic())
        if news.is_newest and self._trusts_relay:
            self._poll = None
            return None, 0.0

        if not news.successors <= self._announced:  # A poll that began before this is too old.
            self._announced = news.successors
            self._poll = None
            self._answered = -math.inf
        head = self._ask_store(held, bool(news.successors), until, is_patient)
        if head is not None:
            self.note(head)
        has_waited = news.is_newest or self._poll is not None
        return head, 0.0 if has_waited else self._pause()

    def _pause(self) -> float:
        """Pauses grow to a quarter of a second, and from there are a tenth of the quiet time."""
        quiet = time.monotonic() - self._quiet_since
        return min(max(quiet / 2, 0.002), max(quiet / 10, 0.25), _LONGEST_PAUSE)

    def _ask_store(
        self, held: Manifest | None, is_announced: bool, until: float, is_patient: bool
    ) -> int | None:
        is_fresh = self._poll is None or self._poll.held is not held
        if self._poll is None or is_fresh:
            if not is_patient and time.monotonic() < self._answered + self._pause():
                return None
            ask = Job(functools.partial(self._answer, held, is_announced), daemon=True)
            self._poll = _Poll(held, is_announced, time.monotonic(), ask)
        _, was_announced, started, job = self._poll
        if is_patient and not self._is_slow:
            until = max(until, started + GRACE_SECONDS)
        if not job.wait(until - time.monotonic()):
            waited = time.monotonic() - started
            self._is_slow |= waited >= GRACE_SECONDS
            if waited > 5 * GRACE_SECONDS:
                self._warn(f"{self._chain.name} has not answered for {waited:.0f} seconds.")
            return None

        self._poll, self._answered = None, time.monotonic()
        try:
            head, following, self._answered = job.result()
        except StoreError as error:
            if is_permanent(error):
                raise
            self._is_slow = True
            self._warn(str(error))
            return None
        self._is_slow = self._answered - started > GRACE_SECONDS
        self._has_warned &= self._is_slow
        if was_announced:
            self.following = following
            self._trusts_relay = following is not None and following.checksum in self._announced
        if head is None and not (is_fresh or self._is_slow):  # That answer may be old by now.
            return self._ask_store(held, is_announced, until, is_patient)
        if head is not None and held is not None and head <= held.version:
            self.warn_of_rollback(held)
        return head

    def _answer(self, held: Manifest | None, is_announced: bool) -> _Answer:
        """An announced manifest is read in the same round trip, which spares the pull its own."""

        def read_following() -> Manifest | None:
            assert held is not None
            with contextlib.suppress(CorruptError):
                return self._chain.manifest(held.version + 1)
            return None

        read_head = functools.partial(self._chain.news, held)
        if not is_announced:
            return _Answer(read_head(), None, time.monotonic())
        found: list[Any] = self._chain.store.together(read_head, read_following)
        head, following = found
        return _Answer(head, following, time.monotonic())

    def _warn(self, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning("No new version can be seen until the store is back: %s", problem)


def seconds_to_wait(timeout: float | None) -> float:
    """A caller's ``timeout``, which is infinite for None and for more than a lock can wait."""
    if timeout is not None and not (isinstance(timeout, Real) and timeout >= 0):
        raise InputError(f"timeout: expected None or seconds, at least 0, found {shown(timeout)}.")
    return math.inf if timeout is None or timeout > 1e9 else float(timeout)
