"""Knows which of a trainer's vLLM servers may be sampled from, and keeps them current."""

import dataclasses
import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from typing import Any

import jaxrefit as jr
from jaxrefit.integrations.tunix.steps import StepPublisher
from jaxrefit.integrations.vllm.client import Server
from jaxrefit.integrations.vllm.rollout import Rollout, Stopped, Update
from jaxrefit.integrations.vllm.routes import Rank, Routes
from jaxrefit.integrations.vllm.versions import Target
from jaxrefit.store.chain import Chain

logger = logging.getLogger(__name__)

_SILENT_SECONDS = 60.0  # A server that does not give its status in this time counts as dead.
_QUICK_POLL_SECONDS = 0.05  # Between looks at a server that is about to be current.
_SLOW_POLL_SECONDS = 1.0
_LONGEST_RETRY_SECONDS = 30.0  # After an update that failed, which may download a lot each time.
_STRAGGLER_SECONDS = 1.0  # The least that the others get, once one server has a version.
_EXPLAIN_EVERY_SECONDS = 30.0
_CLOSING_SECONDS = 60.0


@dataclasses.dataclass(eq=False)
class Member:
    """What is known of one server.

    Attributes:
        routes: For requests that may take long. ``quick_routes`` are for its status.
        instance: The start of the server that last passed its checks.
        version: The version of this run that it holds, if it holds one.
        is_loading: Whether an update has paused it.
        fault: Why it cannot answer requests.
        is_silent: Whether that is because it gave no status, or is paused for good.
        refusal: Why it does not suit this run, which only a restart can change.
        update_error: Why its last update failed. It may still serve an older version.
        requests: Its open requests, of all batches.
        sent: How many requests it has been sent.
    """

    routes: Routes
    quick_routes: Routes
    instance: str | None = None
    version: int | None = None
    is_loading: bool = False
    fault: str | None = None
    is_silent: bool = False
    refusal: jr.RefitError | None = None
    update_error: str | None = None
    requests: set[object] = dataclasses.field(default_factory=set)
    sent: int = 0

    @property
    def problem(self) -> str | None:
        return self.fault or (self.refusal and str(self.refusal)) or self.update_error


class Servers:
    """Watches each server on a thread of its own, so that an absent one holds up no other.

    Args:
        chain: The publisher's store. A version's number alone could be that of another store.
        source: The ``init_info`` to update the servers with, or None if something else does that.
        check: Raises ``InputError`` or ``MismatchError`` if a server does not suit the run. It is
            called again after a restart, and is told whether the server is paused.
    """

    def __init__(
        self,
        addresses: Sequence[str],
        steps: StepPublisher,
        chain: Chain,
        *,
        source: Mapping[str, Any] | None,
        check: Callable[[Routes, bool], None],
        max_lag: int,
        timeout: float,
    ) -> None:
        self.members = [
            Member(Routes(address, timeout), Routes(address, min(timeout, _SILENT_SECONDS)))
            for address in addresses
        ]
        self._steps = steps
        self._chain = chain
        self._source = source
        self._check = check
        self._max_lag = max_lag
        self._timeout = timeout
        self._changed = steps.changed
        self._targets: dict[int, Target] = {}
        self._updates: list[Update] = []
        self._stop = threading.Event()
        self._updaters: list[threading.Thread] = []
        self._is_running = False
        self._sampled_sync = -1  # The last sync after which a server has been ready.
        self._stragglers_until = 0.0

    def check_all(self) -> None:
        """Raises if a server does not suit the run, or if none answers."""
        with futures.ThreadPoolExecutor(len(self.members)) as pool:
            list(pool.map(self._look, self.members))
        for member in self.members:
            if member.refusal is not None:
                raise member.refusal
        if all(member.fault for member in self.members):
            raise jr.InputError(
                f"servers: expected at least one that answers, found none.{self.describe()}\n"
                "Check the addresses, and start the servers before the trainer."
            )

    def start(self) -> None:
        """Starts the threads, unless they are running. Tunix may sample after it has closed."""
        with self._changed:
            if self._is_running:
                return
            self._is_running = True
            self._stop = threading.Event()
            self._updaters = []
            for member in self.members:
                self._start_thread(self._watch, member)
                if self._source is not None:
                    self._updaters.append(self._start_thread(self._update, member))

    def wait_for_first_version(self) -> None:
        """Raises if a server that answers cannot load it, or if none has."""
        self._wait(self._has_settled, self._timeout)
        failed = [member for member in self.members if member.update_error and not member.fault]
        if failed:
            raise jr.MismatchError(
                f"servers: {failed[0].routes.address} cannot take the actor's weights. "
                f"{failed[0].update_error}\nIt must reach the store, and have the actor's model. "
                "The publisher needs export=to_hf(actor), and the server's dtype."
            )
        if not self.ready():
            raise self._none_ready()

    def ready(self) -> list[Member]:
        """The servers whose weights are fresh enough to sample from now."""
        return [
            member
            for member in self.members
            if self._steps.is_fresh(member.version, self._max_lag) and not member.is_loading
        ]

    def wait_until_ready(self) -> list[Member]:
        """Waits for one ready server, and then briefly for the others, so that all get work."""
        with self._changed:
            started = time.monotonic()
            if not self._wait(lambda: bool(self.ready()), self._timeout):
                raise self._none_ready()
            if self._sampled_sync != self._steps.syncs:
                self._sampled_sync = self._steps.syncs
                now = time.monotonic()
                self._stragglers_until = now + max(_STRAGGLER_SECONDS, now - started)

            def all_are_in() -> bool:
                ready = self.ready()
                return all(member in ready or member.problem for member in self.members)

            self._changed.wait_for(all_are_in, self._stragglers_until - time.monotonic())
            return self.ready()

    def pass_over(self, member: Member, reason: str) -> None:
        """Sends a server no more requests until it has been looked at again."""
        with self._changed:
            if member.fault is None:
                logger.warning("%s is passed over. %s", member.routes.address, reason)
            member.fault = reason
            member.version = None
            self._changed.notify_all()

    def take_updates(self) -> list[Update]:
        with self._changed:
            updates = self._updates
            self._updates = []
        return updates

    def describe(self) -> str:
        """A line for each server."""
        lines = ""
        for member in self.members:
            holding = "no version of this run"
            if member.version is not None:
                holding = (
                    f"version {member.version}, with a lag of {self._steps.lag(member.version)}"
                )
            lines += f"\n  {member.routes.address}: {member.problem or f'It holds {holding}.'}"
        return lines

    def close(self) -> None:
        """Lets the servers take the last version, and stops."""
        if self._is_running and self._source is not None:
            self._wait(self._has_settled, min(self._timeout, _CLOSING_SECONDS))
        self.stop()

    def stop(self) -> None:
        """Ends the threads, and waits for the updates that have paused their servers."""
        with self._changed:
            self._is_running = False
            self._stop.set()
            self._changed.notify_all()
        deadline = time.monotonic() + min(self._timeout, _CLOSING_SECONDS)
        for thread in self._updaters:
            thread.join(max(deadline - time.monotonic(), 0))

    def _has_settled(self) -> bool:
        return all(self._is_current(member) or member.problem for member in self.members)

    def _is_current(self, member: Member) -> bool:
        return member.version == self._steps.newest_version and not member.is_loading

    def _wait(self, condition: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        with self._changed:
            while True:
                left = deadline - time.monotonic()
                if self._changed.wait_for(condition, min(left, _EXPLAIN_EVERY_SECONDS)):
                    return True
                left = deadline - time.monotonic()
                if left <= 0:
                    return False
                logger.warning(
                    "Training waits for up to %.0f more seconds for the servers to take version "
                    "%s.%s",
                    left,
                    self._steps.newest_version,
                    self.describe(),
                )

    def _none_ready(self) -> jr.RefitError:
        advice = "" if self._source else "\nCheck that `jaxrefit follow` runs, on the same store."
        return jr.RefitError(
            f"No server has come within max_lag={self._max_lag} of version "
            f"{self._steps.newest_version} in {self._timeout:g} seconds, which is rollout_engine's "
            f"timeout.{self.describe()}{advice}"
        )

    def _start_thread(
        self, work: Callable[[Member, threading.Event], None], member: Member
    ) -> threading.Thread:
        thread = threading.Thread(None, work, "jaxrefit-server", [member, self._stop], daemon=True)
        thread.start()
        return thread

    def _sleep(self, seconds: float, newest: int | None, stop: threading.Event) -> None:
        """Returns early if a version follows ``newest``."""
        with self._changed:
            self._changed.wait_for(
                lambda: stop.is_set() or self._steps.newest_version != newest, seconds
            )

    def _target(self, version: int) -> Target:
        if version not in self._targets:
            self._targets[version] = Target.of(self._chain.manifest(version))
        return self._targets[version]

    def _watch(self, member: Member, stop: threading.Event) -> None:
        while not stop.is_set():
            newest = self._steps.newest_version
            self._look(member)
            is_at_rest = member.problem or self._is_current(member)
            self._sleep(_SLOW_POLL_SECONDS if is_at_rest else _QUICK_POLL_SECONDS, newest, stop)

    def _look(self, member: Member) -> None:
        try:
            ranks = _ranks_if_serving(member.quick_routes)
            is_loading = any(rank.updating for rank in ranks)
            if ranks[0].instance != member.instance:
                self._admit(member, ranks[0].instance, is_loading)
            version = None if member.refusal else self._version_of(ranks)
        except jr.RefitError as error:
            self.pass_over(member, str(error))
            member.is_silent = True
            return
        with self._changed:
            if member.fault and not member.refusal:
                logger.warning("%s answers again.", member.routes.address)
            member.fault = None
            member.is_silent = False
            member.version = version
            member.is_loading = is_loading
            if self._source is None:
                member.update_error = self._followers_error(ranks)
            self._changed.notify_all()

    def _admit(self, member: Member, instance: str, is_paused: bool) -> None:
        try:
            self._check(member.routes, is_paused)
            member.refusal = None
        except (jr.InputError, jr.MismatchError) as error:
            member.refusal = error
            if self._is_running:
                logger.warning("A server is passed over until it restarts. %s", error)
        member.update_error = None
        member.instance = instance

    def _version_of(self, ranks: list[Rank]) -> int | None:
        version = ranks[0].version
        if version is None or self._steps.lag(version) is None:
            return None
        if not self._steps.is_fresh(version, self._max_lag):
            return version  # It gets no request, and the store may have removed its manifest.
        target = self._target(version)
        return version if all(target.matches(x.version, x.checksum) for x in ranks) else None

    def _followers_error(self, ranks: list[Rank]) -> str | None:
        """Why ``jaxrefit follow`` could not stage the newest version. An older error is no news."""
        for rank in ranks:
            if rank.error and f"version {self._steps.newest_version} in " in rank.error:
                return rank.error
        return None

    def _update(self, member: Member, stop: threading.Event) -> None:
        assert self._source is not None
        server = Server(member.routes, self._source, "keep", self._timeout)
        # Each server has a rollout to itself, since one that dies must not hold back the others.
        rollout = Rollout([server], 1, stop)
        pause = _SLOW_POLL_SECONDS
        while not stop.is_set():
            newest = self._steps.newest_version
            self._look(member)  # Another server may have taken its address.
            if newest is None or member.is_silent or member.refusal is not None:
                pause = _SLOW_POLL_SECONDS
            else:
                try:
                    self._bring(server, self._target(newest), rollout)
                    member.update_error = None
                    pause = _SLOW_POLL_SECONDS
                except Stopped:
                    return
                except jr.RefitError as error:
                    self._note_update_error(member, str(error))
                    pause = min(2 * pause, _LONGEST_RETRY_SECONDS)
            self._sleep(pause, newest, stop)

    def _bring(self, server: Server, target: Target, rollout: Rollout) -> None:
        holding = server.look()
        if (target.non_finite or 0) > holding.non_finite:
            raise jr.RefitError(
                f"Version {target.version} is held back, because {target.non_finite} of its "
                "weights are NaN or infinite. The training has diverged."
            )
        update = server.update(target, rollout)
        if update is not None:
            with self._changed:
                self._updates.append(update)

    def _note_update_error(self, member: Member, reason: str) -> None:
        self._look(member)  # If it has died, that is the better explanation.
        with self._changed:
            if member.problem is None:
                logger.warning("%s was not updated. %s", member.routes.address, reason)
            member.update_error = reason
            self._changed.notify_all()


def _ranks_if_serving(routes: Routes) -> list[Rank]:
    ranks = routes.ranks()
    if any(rank.asleep for rank in ranks):
        raise jr.RefitError("It is asleep.")
    if not any(rank.updating for rank in ranks) and routes.call("/is_paused")["is_paused"]:
        later = routes.ranks()  # An update may have begun since the first answer.
        if later == ranks:
            raise jr.RefitError("Something else has paused it.")
        return later
    return ranks
