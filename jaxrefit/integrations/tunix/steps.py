"""Publishes a trainer's weights at each sync, in the background and through outages."""

import functools
import logging
import threading
import time
from concurrent import futures
from typing import Any

import jaxrefit as jr

logger = logging.getLogger(__name__)

_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 30.0


class StepPublisher:
    """Gives each version its training step, and knows how many syncs old each version is.

    One thread publishes. Any thread may wait, and ask about versions.

    Attributes:
        newest: The report of the last version that was committed.
        syncs: How many syncs have followed the first version.
        changed: Is notified when a version is committed.
    """

    def __init__(self, publisher: jr.Publisher) -> None:
        self.newest: jr.PublishReport | None = None
        self.changed = threading.Condition()
        self._publisher = publisher
        self.syncs = 0
        self._sync_of: dict[int, int] = {}  # For each version that was committed.
        self._upload: tuple[int, futures.Future[jr.PublishReport]] | None = None  # With its sync.
        self._unlogged: list[jr.PublishReport] = []

    @property
    def newest_version(self) -> int | None:
        return None if self.newest is None else self.newest.version

    def start(self, weights: Any, step: int) -> None:
        """Publishes the first version, and waits. A store that fails now may be the wrong one."""
        self._note(self.syncs, self._publisher.publish(weights, metadata={"step": step}))

    def publish(self, weights: Any, step: int) -> None:
        """Returns once the weights have been read. If the store fails, the next sync makes up."""
        self.wait()
        self.syncs += 1
        self.send_again(weights, step)

    def send_again(self, weights: Any, step: int) -> None:
        """Starts an upload of the last sync's weights."""
        upload = self._publisher.publish_async(weights, metadata={"step": step})
        upload.add_done_callback(functools.partial(self._note_upload, self.syncs))
        self._upload = (self.syncs, upload)

    def wait(self) -> bool:
        """Waits for the upload, and returns whether the store has the last sync's weights."""
        error = self._upload_error()
        if not isinstance(error, jr.StoreError | None):
            raise error
        return error is None

    def insist(self, weights: Any, step: int, max_lag: int, timeout: float) -> None:
        """After ``publish``, blocks until the store has a version at most ``max_lag`` syncs old.

        This must happen within the sync, since the next training step frees these weights.
        """
        deadline = time.monotonic() + timeout
        pause = _FIRST_PAUSE_SECONDS
        while not self.is_fresh(self.newest_version, max_lag) and not self.wait():
            error = self._upload_error()
            left = deadline - time.monotonic()
            if left <= 0:
                raise jr.StoreError(
                    f"The servers need the weights of step {step}, and the store has refused them "
                    f"for {timeout:g} seconds, which is rollout_engine's timeout. {error}"
                ) from error
            logger.warning(
                "Training waits for up to %.0f more seconds, because the servers need the weights "
                "of step %d and the store has refused them. %s",
                left,
                step,
                error,
            )
            time.sleep(min(pause, left))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            self.send_again(weights, step)

    def lag(self, version: int | None) -> int | None:
        """How many syncs have followed a version, or None if this run did not publish it."""
        if version not in self._sync_of:
            return None
        return self.syncs - self._sync_of[version]

    def is_fresh(self, version: int | None, max_lag: int) -> bool:
        lag = self.lag(version)
        return lag is not None and lag <= max_lag

    def take_metrics(self) -> list[dict[str, float]]:
        """The numbers of each version that was committed since the last call."""
        with self.changed:
            reports = self._unlogged
            self._unlogged = []
        return [report.metrics() for report in reports]

    def _upload_error(self) -> BaseException | None:
        if self._upload is None:
            return None
        sync, upload = self._upload
        self._note_upload(sync, upload)  # This waits for it. Its callback may not have run yet.
        return upload.exception()

    def _note_upload(self, sync: int, upload: futures.Future[jr.PublishReport]) -> None:
        if upload.exception() is None:
            self._note(sync, upload.result())

    def _note(self, sync: int, report: jr.PublishReport) -> None:
        with self.changed:
            if report.version not in self._sync_of:
                self._sync_of[report.version] = sync
                self.newest = report
                self._unlogged.append(report)
                self.changed.notify_all()
