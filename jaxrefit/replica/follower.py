"""What every subscriber does, whatever holds its weights: wait, plan, download, apply, report."""

import contextlib
import copy
import functools
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from contextlib import AbstractContextManager
from typing import Any, Self, TypeVar

from jaxrefit.core.clock import Clock, Span
from jaxrefit.core.errors import (
    CorruptError,
    InputError,
    MismatchError,
    PartialWriteError,
    StoreError,
    check_count,
)
from jaxrefit.core.group import Group, deserialize_error
from jaxrefit.core.threads import Job
from jaxrefit.replica.fetcher import Fetcher, first_failure
from jaxrefit.replica.replica import Replica
from jaxrefit.replica.report import PullReport
from jaxrefit.replica.shards import Shards
from jaxrefit.store.backends import Store, StoreLocation
from jaxrefit.store.chain import Chain, FetchStep
from jaxrefit.store.parts import Needs
from jaxrefit.store.records import MANIFEST_CODEC, Manifest
from jaxrefit.store.relay import Relay
from jaxrefit.store.reporting import Reporter
from jaxrefit.store.watching import GRACE_SECONDS, Watcher, seconds_to_wait

logger = logging.getLogger(__name__)

_MOST_TARGETS = 5  # A pull tries this many heads, if retention removes each before it is fetched.
_LONGEST_RETRY_PAUSE = 30.0

AnyShards = TypeVar("AnyShards", bound=Shards)
Result = TypeVar("Result")


class Follower:
    """The base of ``Subscriber`` and ``HostSubscriber``, which each add ``pull``."""

    def __init__(
        self,
        url: StoreLocation,
        *,
        verify_every: int | None,
        storage_options: Mapping[str, Any] | None = None,
        relay: str | None = None,
        name: str | None = None,
        group: Group | None = None,
        span: Span = contextlib.nullcontext,
    ) -> None:
        if verify_every is not None:
            verify_every = check_count("verify_every", verify_every, 1)
        self._verify_every = verify_every
        self._unverified = 0  # The deltas since the weights were last read in full.
        self._chain = Chain(Store(url, storage_options))
        self._relay = None if relay is None else Relay(relay)
        self._reporter = None if name is None else Reporter(self._chain, self._relay, name)
        self._group = group or Group()
        self._span = span
        self._watcher = Watcher(self._chain, self._relay)
        self._fetcher = Fetcher(self._chain, self._relay)
        self._prefetch: tuple[int | None, Job[int | None]] | None = None
        self._incoming: tuple[int, futures.Future[int | None]] | None = None  # For ready().
        self._retry_pause = 0.0  # How long ready() will rest if its download fails.
        self._rests_until = -math.inf
        self._manifest: Manifest | None = None
        self._needs: Needs = None
        self._run: str | None = None
        self._last_pull: PullReport | None = None
        self._closed = False

    @property
    def version(self) -> int | None:
        """The version that ``pull`` last returned, or None if a later pull spoilt the weights."""
        return None if self._manifest is None else self._manifest.version

    @property
    def metadata(self) -> dict[str, Any] | None:
        """What was published with that version."""
        return None if self._manifest is None else copy.deepcopy(self._manifest.metadata)

    @property
    def last_pull(self) -> PullReport | None:
        """The bytes, the route and the times of the last ``pull`` that succeeded."""
        return self._last_pull

    def latest(self) -> int | None:
        """The newest version in the store, or None if there is none yet. Any process may ask."""
        self._check_open()
        return self._chain.head()

    def wait(self, timeout: float | None = None) -> int | None:
        """Blocks until there is a version after ``version``, and returns the newest.

        If the store was cleared or restored, that can have a number that is no higher than
        ``version``. A warning says so.

        A store that is down or stalled is logged and waited out. A call overruns ``timeout`` by up
        to a second to give the store time to answer, but not again while the outage lasts.

        Returns:
            The version, or None if ``timeout`` seconds pass first.

        Raises:
            StoreError: If the store refuses the request, as it does for wrong credentials.
        """
        return self._wait(timeout, self._watcher.poll)

    def ready(self) -> int | None:
        """A new version that is fully downloaded, or None. It never waits for the store.

        Call it between batches. It looks for a version and downloads it in the background, so that
        ``pull(..., version=...)`` then makes no request. However often it is called, it polls the
        store no more often than ``wait`` does. Every process gets the same answer. If a download
        fails, its sound parts stay, and the rest is tried again after ever longer pauses.
        """
        if self._incoming is None:
            version = self._wait(0, self._peek)
            if version is None:
                return None
            self._incoming = version, self.prefetch(version=version)
        version, download = self._incoming
        state = ("failed" if download.exception() else "done") if download.done() else "running"
        self._group.begin()
        with self._group.reporting():
            self._check_open()
            states = self._group.run_on_leader("ready", state, list)
        if "failed" in states and "running" not in states:
            self._incoming = None
            self._rests_until = time.monotonic() + self._retry_pause
            self._retry_pause = min(max(2 * self._retry_pause, 0.25), _LONGEST_RETRY_PAUSE)
        return version if set(states) == {"done"} else None

    def prefetch(self, *, version: int | None = None) -> futures.Future[int | None]:
        """Downloads and checks, in the background, what the next ``pull`` will need.

        It assumes that ``pull`` will be given the weights that it last returned. That call waits
        for the download, and fetches whatever is still missing.

        Args:
            version: The version to fetch. None is the newest.

        Returns:
            A future of the version that was fetched, or of None if the store is empty. With that
            as its ``version``, ``pull`` makes no request. If the download fails, the future has
            the error, a warning is logged, and ``pull`` tries again.
        """
        self._check_open()
        version = _check_version(version)
        earlier = None if self._prefetch is None else self._prefetch[1]
        if self._prefetch and self._prefetch[0] == version and not self._prefetch[1].done():
            return self._prefetch[1]
        job = Job(functools.partial(self._download_ahead, version, earlier), daemon=True)
        self._prefetch = version, job
        return job

    def close(self) -> None:
        """Ends its use, and leaves the fleet. ``version`` and ``metadata`` stay readable."""
        self._closed = True
        if self._prefetch is None:
            self._fetcher.close()
        else:  # A stalled download is left to finish by itself.
            self._prefetch[1].add_done_callback(lambda _: self._fetcher.close())
            self._prefetch[1].wait(GRACE_SECONDS)
        if self._reporter is not None:
            self._reporter.leave()
        if self._relay is not None:
            self._relay.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._chain.name!r}, version={self.version})"

    def _pull(
        self,
        version: int | None,
        open_replica: Callable[[Manifest], AbstractContextManager[Replica[AnyShards]]],
        make_result: Callable[[Replica[AnyShards]], Result],
    ) -> Result:
        """The stages of a pull.

        Args:
            open_replica: Takes the manifest of the version to reach. Its context surrounds all the
                writes, so that it can report a failure that comes after some of them.
            make_result: Takes the weights once they are that version.
        """
        clock = Clock("pull", self._span)
        group = self._group

        # 1. Take over what a prefetch has downloaded. Pulls on two threads then share nothing.
        if self._prefetch is not None:
            with clock.timing("download"):
                self._prefetch[1].wait()
        self._prefetch = self._incoming = None
        fetcher = self._fetcher
        self._fetcher = Fetcher(self._chain, self._relay)

        group.begin()
        # The guard closes last, so that even a late Ctrl-C hands the written weights over.
        with (
            self._leaving_if_unfit(),
            contextlib.ExitStack() as guard,
            group.reporting(),
            contextlib.closing(fetcher),
        ):
            self._check_open()
            steps: list[FetchStep] = []
            for target, may_move in self._targets(fetcher, _check_version(version), group, clock):
                # 2. Compare the weights' leaves with those of the version that was found. Once
                # steps have been applied, the replica alone holds the weights, so it must stay.
                if not steps:
                    guard.close()
                    first = target
                    with clock.timing("plan"):
                        replica = guard.enter_context(open_replica(target))
                elif (target.schema, target.lora_scales) != (first.schema, first.lora_scales):
                    raise MismatchError(
                        f"During the pull, {self._chain.name} moved on to version "
                        f"{target.version}, which has other leaves or LoRA scales than version "
                        f"{first.version}. Pull into weights of the new model."
                    )

                # 3. Plan, download, check and write. If retention has removed the version
                # meanwhile, the loop tries the new head.
                if self._bring_to(target, replica, fetcher, clock, may_move, steps):
                    break

            # 4. Make the result, and report.
            with clock.timing("finish"):
                if steps:
                    self._verify_if_due(replica)
                result = make_result(replica)
            self._note_pull(target, replica.needs, steps, fetcher, clock)
        return result

    @contextlib.contextmanager
    def _leaving_if_unfit(self) -> Iterator[None]:
        """Around a pull, which may fail after it has written to the weights of the last one."""
        held = self._manifest
        try:
            yield
        except BaseException as error:
            has_written = isinstance(error, PartialWriteError) or hasattr(error, "weights")
            if has_written and self._manifest is held:
                self._manifest = None
            if self._manifest is None and self._reporter is not None:
                self._reporter.leave()
            raise

    def _bring_to(
        self,
        target: Manifest,
        replica: Replica[Any],
        fetcher: Fetcher,
        clock: Clock,
        may_move: bool,
        applied: list[FetchStep],
    ) -> bool:
        """Extends ``applied``. It returns False if ``may_move`` and ``target`` is gone."""
        while True:
            plan = fetcher.fetch(
                target, replica.digest, replica.needs, self._group, clock, may_move
            )
            if plan is None:
                return False
            with clock.timing("apply"):
                for step in plan:
                    if not self._apply(step, replica, fetcher):
                        break  # Another plan must avoid that step.
                    applied.append(step)
                else:
                    return True

    def _apply(self, step: FetchStep, replica: Replica[Any], fetcher: Fetcher) -> bool:
        """Applies one step, or excludes it and returns False if any process finds it wrong."""

        def join(outcomes: list[Any]) -> tuple[Any, int]:
            failures, counts = zip(*outcomes, strict=True)
            return first_failure(list(failures)), max(counts)

        if step.is_anchor:
            logger.info("Loading the whole weights of version %d.", step.version)
        failure = None
        try:
            with self._group.attempt():
                replica.apply(fetcher.tiles(step), step.digest, is_anchor=step.is_anchor)
                self._unverified = 0 if step.is_anchor else self._unverified + 1
        except (CorruptError, StoreError) as error:
            failure = self._group.describe(error)
        outcome = (failure, self._unverified)
        failure, self._unverified = self._group.run_on_leader("applied", outcome, join)
        if failure is not None:
            fetcher.exclude(step, deserialize_error(failure), name_it=True)
            replica.recount()
        return failure is None

    def _verify_if_due(self, replica: Replica[Any]) -> None:
        if self._verify_every is None or self._unverified < self._verify_every:
            return
        expected = replica.digest
        replica.recount()
        if replica.digest != expected:
            self._manifest = None
            raise MismatchError(
                f"A full check found the digest {replica.digest}, and not {expected}. The weights "
                "were written wrongly, or something else wrote to them. Pull again to load an "
                "anchor."
            )
        self._unverified = 0

    def _note_pull(
        self, target: Manifest, needs: Needs, steps: list[FetchStep], fetcher: Fetcher, clock: Clock
    ) -> None:
        fetcher.log_problems(target)
        if self._manifest is not None and fetcher.contradicts(self._manifest):
            self._watcher.warn_of_rollback(self._manifest)
        self._manifest, self._needs, self._run = target, needs, fetcher.run or self._run
        self._watcher.note(target.version)
        self._retry_pause = 0.0
        self._rests_until = -math.inf
        if self._reporter and self._run and self._group.is_leader:
            self._reporter.serve(self._run, target)
        seconds = clock.elapsed
        self._last_pull = PullReport(
            version=target.version,
            anchor=next((step.version for step in reversed(steps) if step.is_anchor), None),
            deltas=sum(not step.is_anchor for step in steps),
            store_bytes=fetcher.traffic["store"],
            relay_bytes=fetcher.traffic["relay"],
            plan_seconds=seconds - sum(clock.seconds[x] for x in ("download", "apply", "finish")),
            download_seconds=clock.seconds["download"],
            apply_seconds=clock.seconds["apply"],
            finish_seconds=clock.seconds["finish"],
            seconds=seconds,
        )

    def _check_open(self) -> None:
        if self._closed:
            raise InputError(f"{self!r} is closed. Make a new one.")

    def _wait(
        self,
        timeout: float | None,
        look: Callable[[Manifest | None, float], tuple[int | None, float]],
    ) -> int | None:
        started = time.monotonic()

        def poll(_: list[Any]) -> tuple[int | None, float | None]:
            """A new version, or else how long to sleep. That is None once the time is up."""
            head, pause = look(self._manifest, deadline)
            left = deadline - time.monotonic()
            return head, min(pause, left) if left > 0 else None

        while True:
            self._group.begin()
            with self._group.reporting():
                self._check_open()
                deadline = started + seconds_to_wait(timeout)
                head, pause = self._group.run_on_leader("wait", None, poll)
            if head is not None or pause is None:
                return head
            time.sleep(pause)

    def _peek(self, held: Manifest | None, deadline: float) -> tuple[int | None, float]:
        if time.monotonic() < self._rests_until:
            return None, 0.0
        return self._watcher.peek(held, deadline)

    def _targets(
        self, fetcher: Fetcher, version: int | None, group: Group, clock: Clock
    ) -> Iterator[tuple[Manifest, bool]]:
        """Versions to try for, each with whether another may follow if it cannot be reached."""

        def choose(versions: list[int | None]) -> Manifest:
            wanted, is_named = group.same("version", versions), self._reporter is not None
            return fetcher.target(wanted, self._manifest, self._watcher, is_named)

        for tries_left in reversed(range(_MOST_TARGETS)):
            with clock.timing("plan"):
                target = group.run_on_leader("target", version, choose, MANIFEST_CODEC)
            yield target, tries_left > 0

    def _download_ahead(self, version: int | None, earlier: Job[int | None] | None) -> int | None:
        """Each process prefetches by itself, and the pull makes them agree."""
        if earlier is not None:
            earlier.wait()
        held = self._manifest
        fetcher = self._fetcher
        alone = Group()
        clock = Clock("prefetch", self._span)
        try:
            fetcher.refresh()
            if version is None and held is None and self._chain.head() is None:
                return None
            for target, may_move in self._targets(fetcher, version, alone, clock):
                needs = self._needs if held and held.schema == target.schema else None
                digest = None if held is None else held.digest
                plan = fetcher.fetch(target, digest, needs, alone, clock, may_move, ahead=True)
                if plan is not None:
                    break
            fetcher.log_problems(target)
        except Exception as error:
            logger.warning("prefetch failed, so pull will try again: %s", error)
            raise
        return target.version


def _check_version(version: int | None) -> int | None:
    return None if version is None else check_count("version", version, 0)
