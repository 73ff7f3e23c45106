"""Chooses a plan on which all processes agree and downloads it, or another one if that fails."""

import functools
import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from jaxrefit.core.clock import Clock
from jaxrefit.core.errors import RefitError
from jaxrefit.core.group import Codec, Group, deserialize_error
from jaxrefit.store.chain import Chain, FetchPlan, FetchStep, Planner
from jaxrefit.store.parts import Download, Needs, download_memory
from jaxrefit.store.records import Manifest, Part
from jaxrefit.store.relay import Relay
from jaxrefit.store.watching import Watcher
from jaxrefit.wire.tiles import Tile

logger = logging.getLogger(__name__)

_PLAN_CODEC: Codec[FetchPlan | None] = (
    msgspec.to_builtins,
    functools.partial(msgspec.convert, type=FetchPlan | None),
)


class Fetcher:
    """Chooses plans for all the processes, and downloads them. A prefetch hands it to a pull.

    Attributes:
        run: The store's name on the relay, if it was read.
    """

    def __init__(self, chain: Chain, relay: Relay | None) -> None:
        self._chain, self._relay = chain, relay
        self._download: Download | None = None
        self.run: str | None = None
        self._may_drop = False  # Whether what is downloaded was for an earlier prefetch.
        self._wants_head = False  # Whether the last target was the head.
        self._planner = Planner(chain)
        self._last: tuple[Manifest, str | None, FetchPlan] | None = None  # Target, start, plan.
        self._broken: set[FetchStep] = set()
        self._problems: list[RefitError] = []

    @property
    def traffic(self) -> Counter[str]:
        return Counter() if self._download is None else self._download.traffic

    def refresh(self) -> None:
        """Before a prefetch, which must ask the store again and not pile up on earlier ones."""
        self._may_drop = True
        self._forget()

    def target(
        self, version: int | None, held: Manifest | None, watcher: Watcher, needs_run: bool
    ) -> Manifest:
        """The store's manifest of ``version``, or of its head."""
        self._wants_head = version is None
        self._broken = set()  # What failed in a prefetch gets another try.
        self._problems = []
        if self._last is not None and self._last[0].version == version:
            return self._last[0]
        self._planner = Planner(self._chain)
        following = watcher.following
        if held and following and following.version == version and following.follows(held):
            self._planner.manifests[version] = following
            return following

        likely = range(0) if version is None else range(version, version + 1)
        if held is not None and (version is None or version > held.version):
            last = max(watcher.head or 0, held.version + 1) if version is None else version
            likely = range(held.version + 1, last + 1)
        find = functools.partial(self._planner.target, version, likely)
        if not needs_run:
            return find()
        found: list[Any] = self._chain.store.together(find, self._chain.run_id)
        target, self.run = found
        return target

    def fetch(
        self,
        target: Manifest,
        digest: str | None,
        needs: Needs,
        group: Group,
        clock: Clock,
        may_move: bool,
        *,
        ahead: bool = False,
    ) -> FetchPlan | None:
        """Downloads the cheapest plan from ``digest`` whose every part is there and sound.

        If there is none, but ``may_move`` and another target is worth a try, it returns None.
        """
        plans = self._plans(target, digest)

        def choose(_: list[Any]) -> FetchPlan | None:
            plan = next((plan for plan in plans if self._broken.isdisjoint(plan)), None)
            if plan is None and not (may_move and self._has_moved(target)):
                self._chain.check_kept(target.version)
                raise type(self._problems[0])(
                    f"There is no way to version {target.version}. {self._problems[0]}"
                ) from self._problems[0]
            return plan

        while True:
            with clock.timing("plan"):
                plan = group.run_on_leader("plan", None, choose, _PLAN_CODEC)
            if plan is None:
                self._forget()
                return None
            # The anchor comes last, since it is the most to fetch in vain.
            steps = {part: n for n, step in [*enumerate(plan)][::-1] for part in step.parts}
            download = self._download_for(target, steps, needs, group)
            anchor = {part for step in plan if step.is_anchor for part in step.parts}
            with clock.timing("download"):
                failed = download.fetch(list(steps), anchor, check_anchor=ahead)
                own = None if failed is None else [steps[failed[0]], group.describe(failed[1])]
                failure = group.run_on_leader("download", own, first_failure)
            if failure is None:
                self._last = target, digest, plan
                return plan
            self.exclude(plan[failure[0]], deserialize_error(failure[1]))

    def tiles(self, step: FetchStep) -> list[Tile]:
        assert self._download is not None
        return self._download.tiles(step.parts)

    def exclude(self, step: FetchStep, problem: RefitError, *, name_it: bool = False) -> None:
        """Keeps later plans from using a step."""
        if name_it:
            what = f"The {'anchor' if step.is_anchor else 'delta'} of version {step.version}"
            problem = type(problem)(f"{what} in {self._chain.name} is unusable. {problem}")
            # An error names the first problem, and this one may have come after other writes.
            self._problems.insert(0, problem)
        else:
            self._problems.append(problem)
        self._broken.add(step)

    def contradicts(self, held: Manifest) -> bool:
        """Whether the manifests that were read give ``held``'s number to other weights."""
        same, following = (self._planner.manifests.get(held.version + n) for n in (0, 1))
        claims = {same.checksum if same else None, following.parent if following else None}
        return not claims <= {None, held.checksum}

    def log_problems(self, target: Manifest) -> None:
        for problem in dict.fromkeys(map(str, self._problems)):
            logger.warning(
                "Reached version %d by avoiding an object that is unusable. %s",
                target.version,
                problem,
            )

    def close(self) -> None:
        if self._download is not None:
            self._download.close()
        self._download = None

    def _forget(self) -> None:
        self._planner, self._last = Planner(self._chain), None
        self._broken, self._problems = set(), []

    def _download_for(
        self, target: Manifest, parts: Iterable[Part], needs: Needs, group: Group
    ) -> Download:
        """An earlier prefetch's sound parts stay if all of them are still wanted."""
        if self._may_drop and self._download and self._download.held.keys() - parts:
            self.close()
        self._may_drop = False
        old = self._download
        if old is not None and old.schema == target.schema and old.needs in (needs, None):
            old.needs = needs
            return old
        self.close()
        memory = download_memory(target.schema.nbytes, len(group.processes))
        self._download = Download(self._chain.store, target.schema, memory, needs, self._relay)
        return self._download

    def _plans(self, target: Manifest, digest: str | None) -> Iterator[FetchPlan]:
        if self._last is not None and self._last[:2] == (target, digest):
            yield self._last[2]
        yield from self._planner.plans(target, digest, self._problems)

    def _has_moved(self, target: Manifest) -> bool:
        """Whether a second look for the version could find another manifest."""
        return self._wants_head and self._chain.head() != target.version


def first_failure(failures: list[Any]) -> Any:
    """For ``run_on_leader``: the failure of the first process that has one, or None."""
    return next(filter(None, failures), None)
