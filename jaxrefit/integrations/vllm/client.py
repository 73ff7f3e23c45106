"""Updates the weights of a running ``vllm serve``. It needs neither vLLM nor JAX."""

import contextlib
import math
import threading
import time
from collections.abc import Mapping
from typing import Any

from jaxrefit.core.errors import RefitError
from jaxrefit.integrations.vllm.rollout import Holding, Rollout, Stopped, Update
from jaxrefit.integrations.vllm.routes import Asleep, Rank, Routes
from jaxrefit.integrations.vllm.versions import Target

PAUSE_MODES = ("keep", "wait", "abort")

_LONGEST_POLL_SECONDS = 0.25
# A server generates nothing while it reads its weights, so that gets this share of its time.
_VERIFYING_SHARE = 0.01
_LONGEST_UNVERIFIED_SECONDS = 60.0


class Server:
    """One server, and the store that it pulls from. It is a ``Member`` of a rollout.

    Args:
        source: The ``init_info`` of the server's backend, which has the store's ``url``.
        pause_mode: What happens to running requests. They are kept and computed again with the new
            weights, waited for, or aborted.
        timeout: The seconds that the staging of one version may take.
    """

    def __init__(
        self, routes: Routes, source: Mapping[str, Any], pause_mode: str, timeout: float
    ) -> None:
        self.routes = routes
        self.may_be_paused = False
        self._source = dict(source)
        self._pause_mode = pause_mode
        self._timeout = timeout
        self._instance: str | None = None  # The start of the server that was last connected.
        self._next_verify = -math.inf
        self._holding = Holding(None, None, 0)
        self._is_whole = True
        self._announced: Target | None = None  # To the fleet, and to the server's clients.
        self._sleeps_when_announced = 0

    def look(self) -> Holding:
        started = time.monotonic()
        must_verify = started >= self._next_verify
        ranks = self.routes.ranks(verify=must_verify)
        if must_verify:
            interval = (time.monotonic() - started) / _VERIFYING_SHARE
            self._next_verify = started + min(interval, _LONGEST_UNVERIFIED_SECONDS)
        self.may_be_paused = any(rank.updating for rank in ranks)
        self._check_awake(ranks)

        if ranks[0].instance != self._instance or not all(rank.connected for rank in ranks):
            self._check_all_seen(ranks)
            self.routes.call("/init_weight_transfer_engine", {"init_info": self._source})
            self._instance = ranks[0].instance
            self._announced = None
            ranks = self.routes.ranks()
        if ranks[0].sleeps != self._sleeps_when_announced:
            self._announced = None
        if not ranks[0].asleep:
            self._sleeps_when_announced = ranks[0].sleeps
        self._is_whole = all(rank.whole for rank in ranks)
        if not self._is_whole and not self.may_be_paused:
            self._release(serving=False)
        self._holding = _holding(ranks)
        return self._holding

    def update(self, target: Target, rollout: Rollout) -> Update | None:
        """Raises ``RefitError`` with the cause, and whether the server serves or is paused."""
        if target.matches(*self._holding[:2]) and not self.may_be_paused:
            self._announce(target)
            rollout.note_served(target)
            return None
        started = time.perf_counter()
        try:
            nbytes = self._stage(target, rollout.stop)
        except RefitError as error:
            raise RefitError(f"{error}\n{self._resume_if_whole()}") from error
        stage_seconds = time.perf_counter() - started

        with rollout.turn(self, target):
            self._check_awake(self.routes.ranks())  # Staging and waiting may have taken minutes.
            pause_seconds = self._load(target)
        return Update(nbytes, stage_seconds, pause_seconds)

    def close(self) -> None:
        """The server keeps its weights, and goes on reporting them to the fleet."""

    def _check_awake(self, ranks: list[Rank]) -> None:
        """A server whose weights alone are awake may be updated, and stays paused."""
        if any("weights" in rank.asleep for rank in ranks):
            raise Asleep("It is asleep.")
        is_explained = self.may_be_paused or any(rank.asleep for rank in ranks)
        if not is_explained and self.routes.call("/is_paused")["is_paused"]:
            raise Asleep("Something else has paused it.")

    def _check_all_seen(self, ranks: list[Rank]) -> None:
        if not ranks[0].sees_all_engines:
            return
        expected = self.routes.call("/get_world_size")["world_size"]
        if len(ranks) != expected:
            raise RefitError(
                f"The server has {expected} ranks, and answers for {len(ranks)}, so the weights of "
                "the others cannot be confirmed. Its API process must load the jaxrefit plug-in."
            )

    def _stage(self, target: Target, stop: threading.Event) -> int:
        """Waits until every host has the version in memory, and returns the bytes that took."""
        started = time.monotonic()
        self.routes.tell_ranks("stage", version=target.version)
        while True:
            waited = time.monotonic() - started
            if stop.wait(min(0.01 + waited / 10, _LONGEST_POLL_SECONDS)):
                raise Stopped
            keepers = [rank for rank in self.routes.ranks() if rank.keeper]
            if all(target.matches(rank.staged, rank.staged_checksum) for rank in keepers):
                pulls = [rank.last_pull for rank in keepers if rank.last_pull]
                return int(sum(pull["store_bytes"] + pull["relay_bytes"] for pull in pulls))
            if all(rank.staged == target.version for rank in keepers):
                raise RefitError(
                    f"The server found another version {target.version} than this command did. "
                    "Check that the URL names the same store on both hosts."
                )
            if not any(rank.staging for rank in keepers):
                errors = (rank.error for rank in keepers if rank.error)
                raise RefitError(next(errors, "Something else is updating this server."))
            if waited > self._timeout:
                raise RefitError(f"Staging has taken over {self._timeout:g} seconds.")

    def _load(self, target: Target) -> float:
        """Pauses, loads and resumes. It returns the seconds that the server was paused for."""
        was_interrupted = self.may_be_paused
        self.may_be_paused = True
        self.routes.tell_ranks("hold")
        started = time.perf_counter()
        try:
            ranks = self._pause_and_load(target, was_interrupted)
        except RefitError:
            try:  # The hosts still have the verified version, and now all of it is loaded.
                ranks = self._pause_and_load(target, was_interrupted=True)
            except RefitError as error:
                state = self._resume_if_whole()
                if not self.may_be_paused:
                    self._check_awake(self.routes.ranks())  # Then a sleep was the cause.
                raise RefitError(f"{error}\n{state}") from error
        self._resume(ranks)
        pause_seconds = time.perf_counter() - started
        self._release(serving=True)
        self._announced = target
        return pause_seconds

    def _pause_and_load(self, target: Target, was_interrupted: bool) -> list[Rank]:
        # Pausing clears the prefix cache, whose entries were computed with the old weights.
        self.routes.call(f"/pause?mode={self._pause_mode}&clear_cache=true", {})
        if was_interrupted:
            self._end_open_update()
        self.routes.call("/start_weight_update", {})
        self.routes.call("/update_weights", {"update_info": {"version": target.version}})
        self.routes.call("/finish_weight_update", {"weight_version": str(target.version)})
        ranks = self.routes.ranks()
        behind = [n for n, x in enumerate(ranks) if not target.matches(x.version, x.checksum)]
        if behind:
            raise RefitError(f"After the update, the ranks {behind} do not hold that version.")
        return ranks

    def _end_open_update(self) -> None:
        """After a failure some ranks may still be in an update, and would refuse another."""
        with contextlib.suppress(RefitError):
            self.routes.call("/finish_weight_update", {})

    def _resume_if_whole(self) -> str:
        """Resumes a server whose ranks all hold one version, and says what state it is in."""
        if not self.may_be_paused:
            if not self._is_whole:
                return "Its weights were discarded or replaced, so do not trust what it generates."
            return "It goes on serving its old weights."
        try:
            self._end_open_update()
            ranks = self.routes.ranks()
            if not all(rank.whole and rank.checksum == ranks[0].checksum for rank in ranks):
                self.routes.tell_ranks("hold", serving=False)
                return "It has no whole weights, so it stays paused until an update succeeds."
            version = ranks[0].version
            if version is not None:
                self._label(version)
            self._resume(ranks)
            self._release(serving=True)
        except RefitError:
            return "It may still be paused."
        return (
            f"It goes on serving {'its old weights' if version is None else f'version {version}'}."
        )

    def _resume(self, ranks: list[Rank]) -> None:
        """vLLM would resume a server that has no memory. Waking it resumes it in any case."""
        if not any(rank.asleep for rank in ranks):
            self.routes.call("/resume", {})

    def _release(self, *, serving: bool) -> None:
        self.routes.tell_ranks("release", serving=serving)
        self.may_be_paused = False
        self._announced = None

    def _announce(self, target: Target) -> None:
        """Names a version that the server loaded as it started, or that it has woken up with."""
        if self._announced != target:
            self._label(target.version)
            self._release(serving=True)
            self._announced = target

    def _label(self, version: int) -> None:
        """Sets what ``return_weight_versions`` gives."""
        self.routes.call("/update_weight_version", {"new_version": str(version)})


def _holding(ranks: list[Rank]) -> Holding:
    first = ranks[0]
    non_finite = min(rank.non_finite for rank in ranks)
    if all((rank.version, rank.checksum) == (first.version, first.checksum) for rank in ranks):
        return Holding(first.version, first.checksum, non_finite)
    return Holding(None, None, non_finite)
