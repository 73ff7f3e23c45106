"""Replays a store: every delta and every anchor, each against its version's digest."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from jaxrefit.core.errors import CorruptError
from jaxrefit.core.progress import progress
from jaxrefit.replica.host import HostShards
from jaxrefit.replica.replica import Replica
from jaxrefit.store.records import Manifest, Parts, total_size
from jaxrefit.store.survey import History, Problem


@dataclass(frozen=True, kw_only=True)
class Audit:
    """``reached`` has the versions that some route gives, and ``nbytes`` is what was checked."""

    reached: tuple[int, ...]
    anchors: int
    nbytes: int
    problems: tuple[Problem, ...]


def audit(history: History) -> Audit:
    """Goes on past damage, from the next anchor. A store that cannot be read raises instead."""
    replay = _Replay(history)
    for manifest in progress(history.manifests(replay.problems), "verifying"):
        replay.take(manifest)
    return Audit(
        reached=tuple(replay.reached),
        anchors=replay.anchors,
        nbytes=replay.nbytes,
        problems=history.lasting(replay.problems),
    )


class _Replay:
    def __init__(self, history: History) -> None:
        self.problems: list[Problem] = []
        self.reached: list[int] = []
        self.anchors = self.nbytes = 0
        self._history = history
        self._previous: Manifest | None = None
        self._replica: Replica[HostShards] | None = None  # It holds the previous version.

    def take(self, manifest: Manifest) -> None:
        version, known = manifest.version, len(self.problems)
        held, self._replica = self._replica, None
        with self._noting(version):
            if not self._follows(manifest):
                held = None
            if manifest.base is not None:
                self._apply(held, manifest, manifest.parts, anchor=False)
                self._replica = held
        del held
        with self._noting(version):
            parts = self._history.chain.whole_parts(manifest)
            if parts is not None:
                replica = self._replica or Replica(HostShards.alone(manifest.schema))
                self._take_anchor(replica, manifest, parts)
        if self._replica is not None:
            self.reached.append(version)
        elif len(self.problems) == known:
            self._cut_off(version)
        self._previous = manifest

    def _take_anchor(self, replica: Replica[HostShards], manifest: Manifest, parts: Parts) -> None:
        try:
            self._apply(replica, manifest, parts, anchor=True)
        except CorruptError:
            if self._history.chain.whole_parts(manifest) is None:  # It was just thinned out.
                return
            raise
        self._replica = replica
        self.anchors += 1

    def _follows(self, manifest: Manifest) -> bool:
        """Whether the previous manifest is at hand. If it is not the parent, that is damage."""
        previous = self._previous
        if previous is None or previous.version != manifest.version - 1:
            return False
        if not (manifest.follows(previous) or (manifest.is_whole and manifest.parent is None)):
            raise CorruptError(
                f"It does not follow from version {previous.version}, which is another run's."
            )
        return True

    def _apply(
        self, replica: Replica[HostShards] | None, manifest: Manifest, parts: Parts, anchor: bool
    ) -> None:
        """With no replica, only the checksums are checked."""
        with self._history.download(manifest) as download:
            tiles = download.read(parts)
            if replica is not None:
                replica.apply(tiles, manifest.digest, is_anchor=anchor)
                replica.recount()
                if replica.digest != manifest.digest:
                    raise CorruptError("A full check found another digest for its weights.")
        self.nbytes += total_size(parts)

    def _cut_off(self, version: int) -> None:
        problem = Problem(version, version, "Intact, but no anchor and deltas lead here.")
        if self.problems and self.problems[-1][1:] == (version - 1, problem.message):
            problem = problem._replace(first=self.problems.pop().first)
        self.problems.append(problem)

    @contextlib.contextmanager
    def _noting(self, version: int) -> Iterator[None]:
        try:
            yield
        except CorruptError as error:
            self.problems.append(Problem(version, version, str(error)))
