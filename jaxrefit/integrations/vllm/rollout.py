"""The order in which servers take a version: one first, and then a few at a time."""

import contextlib
import threading
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from jaxrefit.core.errors import RefitError
from jaxrefit.integrations.vllm.routes import Asleep, Routes
from jaxrefit.integrations.vllm.versions import Target


class Stopped(Exception):
    """The command is ending, and the server has not been touched."""


class Holding(NamedTuple):
    """What a server holds. Its version is None unless all its ranks have the same one."""

    version: int | None
    checksum: str | None
    non_finite: int


class Update(NamedTuple):
    """What a version cost a server: its download, its staging while it served, and its pause."""

    nbytes: int
    stage_seconds: float
    pause_seconds: float


class Member(Protocol):
    """A server that ``jaxrefit follow`` keeps current.

    Attributes:
        may_be_paused: Whether an update has paused it, and is not known to have resumed it.
    """

    routes: Routes
    may_be_paused: bool

    def look(self) -> Holding:
        """Asks what it holds now. It raises ``Asleep`` if the server must be left alone."""

    def update(self, target: Target, rollout: "Rollout") -> Update | None:
        """Brings it to a version, after a ``look``. It returns None if it was there."""

    def close(self) -> None: ...


class Rollout:
    """Gives servers their turns to pause, once they have staged a version.

    Args:
        most_paused: How many may be paused at once. One that a failure left paused counts.
        stop: Is set when the command ends.
    """

    def __init__(self, servers: list[Member], most_paused: int, stop: threading.Event) -> None:
        self.stop = stop
        self._servers = servers
        self._most_paused = most_paused
        self._changed = threading.Condition()
        self._loading: set[Member] = set()
        self._proven: set[Target] = set()  # The versions that some server has taken.
        self._first: dict[Target, Member] = {}  # Who is trying, or has failed at, each other one.

    def note_served(self, target: Target) -> None:
        with self._changed:
            self._proven.add(target)
            self._first.pop(target, None)
            self._changed.notify_all()

    @contextlib.contextmanager
    def turn(self, server: Member, target: Target) -> Iterator[None]:
        """Waits until the server may load the version, which it does within the block.

        Raises:
            RefitError: If a failure of another server means that this one must stay as it is.
        """
        with self._changed:
            while not self._may_begin(server, target):
                self._changed.wait(0.25)
            self._loading.add(server)
            if target not in self._proven:
                self._first[target] = server
        try:
            yield
        except Asleep:  # That says nothing about the version, so another server may try it.
            with self._changed:
                self._first.pop(target, None)
            raise
        else:
            self.note_served(target)
        finally:
            with self._changed:
                self._loading.remove(server)
                self._changed.notify_all()

    def _may_begin(self, server: Member, target: Target) -> bool:
        if self.stop.is_set():
            raise Stopped
        first = self._first.get(target, server)
        if first is not server and first not in self._loading:
            raise RefitError(
                f"It stays as it is, because {first.routes.address} tried that version first and "
                "failed."
            )
        paused = {other for other in self._servers if other.may_be_paused}
        if server in paused:
            return first is server
        left_paused = sorted(other.routes.address for other in paused - self._loading)
        if len(left_paused) >= self._most_paused:
            raise RefitError(
                f"It stays as it is, because a failure left {' and '.join(left_paused)} paused, "
                f"and --max-paused is {self._most_paused}."
            )
        return first is server and len(paused | self._loading) < self._most_paused
