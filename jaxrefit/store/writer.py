"""A publisher's decisions about its store: its epoch, version numbers, commits and retention.

Of several publishing processes, only the leader makes them. A steady publish takes four round
trips in series: its parts beside a check that it still owns the store, the commit, a second check,
and the hint.
"""

import contextlib
import functools
import logging
import math
import time
import uuid
from collections.abc import Callable
from typing import Any

from jaxrefit.core.errors import CorruptError, InputError, StoreError, SupersededError
from jaxrefit.core.heartbeat import Heartbeat
from jaxrefit.store.backends import is_permanent
from jaxrefit.store.chain import Chain
from jaxrefit.store.records import (
    HINT_KEY,
    Anchor,
    HeadHint,
    Manifest,
    Parts,
    numbered_key,
    total_size,
)
from jaxrefit.store.relay import Relay
from jaxrefit.store.retention import Retention, spare_anchors
from jaxrefit.wire import container

logger = logging.getLogger(__name__)


class ChainWriter:
    """A publish is ``begin``, ``check`` during its upload, ``commit`` and ``finish``.

    An anchor is ``begin_anchor`` and ``attach``.

    Attributes:
        epoch: The number that this publisher claimed, which is None before its first publish.
        epoch_checksum: The checksum of that claim.
    """

    def __init__(
        self, chain: Chain, relay: Relay | None, anchor_every: int | None, keep: int | None
    ) -> None:
        self._chain, self._store, self._relay = chain, chain.store, relay
        self._anchor_every = anchor_every
        self._retention = None if keep is None else Retention(chain, keep)
        self.epoch: int | None = None
        self.epoch_checksum = ""
        self._last: Manifest | None = None  # The last version that this publisher committed.
        self._last_is_stored = True
        self._oldest = 0
        self._hint: HeadHint | None = None
        self._hint_time = -math.inf
        self._pinned: set[int] = set()  # The versions whose anchors a caller asked for.
        self._was_refused_deletion = False
        self._is_unfinished = False  # Whether an attempt has begun and not succeeded.
        self._anchor_due = self._sweep_due = False
        self._heartbeat: Heartbeat | None = None

    def begin(self, *, whole: bool) -> int:
        """Starts an attempt at whole weights or at a delta, and returns its version."""
        follows_failure, self._is_unfinished = self._is_unfinished, True
        if self.epoch is None:
            self._claim_epoch()
        elif whole or follows_failure:
            self.check()
        if follows_failure:
            self._sweep_due = True
            self._make_room()
        following = 0 if self._last is None else self._last.version + 1
        return max(self._chain.next_version(), following) if whole else following

    def check(self, when: str = "") -> None:
        """Raises if the store is no longer this publisher's, and notices if it was rolled back."""
        is_owner, has_last = self._standing(self._last)
        if self._relay is not None and not (is_owner and has_last):
            self._relay.withdraw()
        if not is_owner:
            raise SupersededError(
                f"{self._chain.name} was cleared, or taken over by a newer publisher{when}. "
                "Stop this trainer, or give it a store of its own."
            )
        if self._last is not None and self._last_is_stored and not has_last:
            logger.warning(
                "%s no longer has version %d, as after a restore from a snapshot. "
                "This publisher goes on with whole weights.",
                self._chain.name,
                self._last.version,
            )
            self._oldest = self._chain.oldest()
            if self._retention is not None:
                self._retention.forget()
        self._last_is_stored = has_last

    def commit(self, version: int, *, base: str | None, **content: Any) -> Manifest | None:
        """Makes a version exist. ``content`` has the fields of ``Manifest`` that describe weights.

        Returns None for a delta that cannot follow the last version: either the store has lost
        that, or an attempt that failed has landed after it. Whole weights take the next number.
        """
        if base is None:
            manifest = self._create(version, self._parent_of(version), None, content)
            while manifest is None:  # A publisher that is being replaced may commit once more.
                version = max(self._chain.next_version(), version + 1)
                manifest = self._create(version, self._parent_of(version), None, content)
        else:
            # An interrupted publish may have committed a version that the baseline never followed.
            last = self._last
            if last is None or last.digest != base or not self._last_is_stored:
                return None
            manifest = self._create(version, last.checksum, base, content)
            if manifest is None:
                return None
        self._announce(manifest)
        self._warn_of_non_finite(manifest)
        self._confirm(manifest)
        return manifest

    def finish(self) -> bool:
        """Ends a publish, unless it returns that an anchor is due."""
        if not self._anchor_due:
            self._sweep()
        return self._anchor_due

    def begin_anchor(self, manifest: Manifest, *, is_asked_for: bool) -> bool:
        """Whether a version, which is the one that the baseline holds, lacks whole weights."""
        assert self._last is not None
        if manifest.checksum != self._last.checksum:
            raise InputError("The last publish was interrupted. Call publish() again first.")
        self.check()
        if self._is_unfinished:
            self._make_room()
        if not self._last_is_stored:
            raise StoreError(
                f"{self._chain.name} no longer has version {self._last.version}. "
                "Call publish(), which will write whole weights."
            )
        if is_asked_for:
            self._pinned.add(manifest.version)
        # No sweep runs until an anchor is done, since the record of a failed one may land late.
        self._anchor_due = self._chain.whole_parts(self._last) is None
        self._is_unfinished |= self._anchor_due
        return self.finish()

    def attach(self, parts: Parts) -> int:
        """Gives the last version an anchor, and returns its bytes."""
        assert self._last is not None
        is_periodic = self._last.version not in self._pinned
        file = Anchor(self._last.checksum, parts, is_periodic).file
        self._sweep_due = True
        self._store.commit(numbered_key("anchors", self._last.version), [file])
        self._anchor_due = self._is_unfinished = False
        self._sweep()
        return total_size(parts) + len(file)

    def close(self) -> None:
        if self._heartbeat is not None and self._relay is not None:
            self._heartbeat.stop()
            self._heartbeat = None
            self._relay.withdraw()

    def _claim_epoch(self) -> None:
        epoch = max(self._chain.numbers("epochs"), default=-1) + 1
        file = container.write("epoch", {"publisher": uuid.uuid4().hex})
        while not self._store.commit(numbered_key("epochs", epoch), [file]):
            epoch += 1
        if self._store.retrying(lambda: self._store.create(numbered_key("epochs", epoch), [file])):
            raise StoreError(
                f"{self._chain.name} does not honour create-if-absent: it created one object "
                "twice, so two publishers could overwrite each other. Use a store with "
                "conditional writes (If-None-Match), and no proxy that drops them."
            )
        self._oldest = self._chain.oldest()
        self.epoch, self.epoch_checksum = epoch, container.checksum(file)

    def _standing(self, last: Manifest | None) -> tuple[bool, bool]:
        """Whether this publisher's epoch is the newest, and whether the store has ``last``."""
        assert self.epoch is not None
        own, following, stored = self._store.together(
            functools.partial(self._chain.epoch_checksum, self.epoch),
            functools.partial(self._chain.epoch_checksum, self.epoch + 1),
            lambda: None if last is None else self._chain.manifest_checksum(last.version),
        )
        is_owner = own == self.epoch_checksum and following is None
        return is_owner, last is None or stored == last.checksum

    def _parent_of(self, version: int) -> str | None:
        return self._chain.manifest_checksum(version - 1) if version else None

    def _create(
        self, version: int, parent: str | None, base: str | None, content: dict[str, Any]
    ) -> Manifest | None:
        assert self.epoch is not None
        manifest = Manifest(
            version=version,
            epoch=self.epoch,
            attempt=uuid.uuid4().hex,
            parent=parent,
            base=base,
            **content,
        )
        if self._store.commit(numbered_key("versions", manifest.version), [manifest.file]):
            return manifest
        self.check()
        return None

    def _warn_of_non_finite(self, manifest: Manifest) -> None:
        """Only a rise is logged, since some models hold infinities on purpose."""
        if not manifest.non_finite or manifest.parent is None:
            return
        previous = self._last
        if previous is None:
            with contextlib.suppress(CorruptError, StoreError):
                previous = self._chain.manifest(manifest.version - 1)
        if previous is None or previous.non_finite is None:
            return
        if manifest.non_finite > previous.non_finite:
            logger.warning(
                "Version %d has %d weights that are NaN or infinite, up from %d in version %d. "
                "The training may have diverged.",
                manifest.version,
                manifest.non_finite,
                previous.non_finite,
                previous.version,
            )

    def _confirm(self, manifest: Manifest) -> None:
        """After a commit: checks for a takeover or a rollback during it, and writes the hint."""
        is_retrying_anchor = self._anchor_due
        is_periodic = self._anchor_every is not None and manifest.version % self._anchor_every == 0
        is_confirmed = False
        try:
            self.check(f" as this one committed version {manifest.version}")
            is_confirmed = True
        except StoreError as error:  # The version is durable, and the next one checks again.
            logger.warning(
                "Version %d is committed, but the check for a newer publisher failed. "
                "The next publish will check again. %s",
                manifest.version,
                error,
            )
        lost_its_base = not self._last_is_stored
        self._anchor_due = not manifest.is_whole and (
            is_retrying_anchor or is_periodic or lost_its_base
        )
        self._sweep_due |= manifest.is_whole and self._retention is not None
        self._last, self._last_is_stored, self._is_unfinished = manifest, True, False

        # A sweep writes the hint itself, and one write is enough.
        sweeps_next = not is_retrying_anchor if self._anchor_due else self._sweep_due
        is_too_soon = time.monotonic() < self._hint_time + self._store.backend.overwrite_seconds
        if is_confirmed and not is_too_soon and not (self._retention and sweeps_next):
            try:
                self._write_hint(HeadHint(manifest.version, self._oldest))
            except StoreError as error:
                logger.warning(
                    "Version %d is committed, but the store's hint of its newest version could not "
                    "be updated. Subscribers still find it. %s",
                    manifest.version,
                    error,
                )

    def _write_hint(self, hint: HeadHint) -> None:
        if hint != self._hint:
            earliest = self._hint_time + self._store.backend.overwrite_seconds
            time.sleep(max(earliest - time.monotonic(), 0))
            self._store.retrying(lambda: self._store.overwrite(HINT_KEY, hint.file))
            self._hint, self._hint_time = hint, time.monotonic()

    def _announce(self, manifest: Manifest) -> None:
        if self._relay is not None:
            self._relay.announce(manifest)
            if self._heartbeat is None:
                self._heartbeat = Heartbeat(self._renew_lease, self._relay.heartbeat_seconds)

    def _renew_lease(self) -> None:
        """Tells subscribers that they need not ask the store, for as long as that is true."""
        assert self._relay is not None
        announced = self._relay.announced
        if announced is not None and all(self._standing(announced)):
            self._relay.renew_lease(announced)

    def _make_room(self) -> None:
        """After a failure in a directory, clears what may be filling the disk before any write."""
        if self._store.backend.is_local and self._retention is not None:
            self._sweep_due = True
            self._tidy(functools.partial(self._expire, self._retention, None))

    def _sweep(self) -> None:
        if not self._sweep_due or self._last is None:
            return
        if self._retention is not None:
            expire = functools.partial(self._expire, self._retention, self._last.version)
            self._sweep_due = not self._tidy(expire)
        elif self._anchor_every is not None:
            self._sweep_due = not self._tidy(functools.partial(self._thin, self._anchor_every))

    def _tidy(self, remove: Callable[[], None]) -> bool:
        """Returns False if the next publish should try again. No failure of it fails a publish."""
        try:
            remove()
        except StoreError as error:
            if not is_permanent(error):
                logger.warning(
                    "Old objects were not removed. The next publish will try again. %s", error
                )
                return False
            if not self._was_refused_deletion:
                logger.warning("Old objects cannot be removed, so the store will grow. %s", error)
            self._was_refused_deletion = True
        return True

    def _expire(self, retention: Retention, head: int | None) -> None:
        """Removes old versions. With no ``head``, the parts of the attempt that failed go too."""
        follows_failure = head is None
        if head is None:
            head = self._chain.next_version() - 1
        oldest, garbage = retention.plan(self._oldest, head, clear_next=follows_failure)
        # This comes after the listings, so that nothing in them is a newer publisher's.
        self.check(f" after version {head} was committed")
        if oldest > self._oldest or not follows_failure:
            self._write_hint(HeadHint(head, oldest))
            self._oldest = oldest
        self._store.retrying(lambda: self._store.delete(garbage))

    def _thin(self, period: int) -> None:
        garbage = spare_anchors(self._chain, period, self._pinned)
        if garbage:
            self.check()
            self._store.retrying(lambda: self._store.delete(garbage))
