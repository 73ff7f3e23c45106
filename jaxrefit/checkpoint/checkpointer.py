"""Numbered checkpoints in one directory, written in the background."""

import atexit
import itertools
import logging
import math
from pathlib import Path
from typing import Self, SupportsIndex

import jax

from jaxrefit.arrays.jax_compat import PyTree
from jaxrefit.arrays.shares import all_processes
from jaxrefit.checkpoint import commit, directory
from jaxrefit.checkpoint.loading import StrictHandling, load
from jaxrefit.checkpoint.saving import Save
from jaxrefit.core.errors import InputError, StoreError, check_count
from jaxrefit.core.group import DEFAULT_TIMEOUT, check_timeout
from jaxrefit.core.progress import progress
from jaxrefit.core.threads import Job
from jaxrefit.files.access import resolve
from jaxrefit.files.buckets import Location, PathLike

logger = logging.getLogger(__name__)


class Checkpointer:
    """Saves step ``n`` as the checkpoint ``dir/n``, and keeps the newest ``keep`` steps.

    Every call first waits for the save in progress, and raises its failure, once. Steps that plain
    Orbax wrote in ``dir`` are listed and loaded too, and are never deleted or replaced.

    Args:
        dir: A directory, which the first save makes, or a ``gs://`` or ``s3://`` URL.
        keep: None keeps every step.
        peer_timeout: On several processes, all make the same calls, within this many seconds of
            each other.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as run, Checkpointer(run, keep=2) as checkpointer:
    ...     for step in range(3):
    ...         checkpointer.save(step, {"loss": 1 / (step + 2)})
    ...     checkpointer.steps(), checkpointer.load()
    ([1, 2], {'loss': 0.25})
    """

    def __init__(
        self, dir: PathLike, *, keep: int | None = None, peer_timeout: float = DEFAULT_TIMEOUT
    ) -> None:
        self.keep = None if keep is None else check_count("keep", keep, 1)
        self._timeout = check_timeout(peer_timeout)
        self.directory = resolve(dir)
        if self.directory.is_file() or directory.find_any(self.directory):
            found = "a file" if self.directory.is_file() else "one checkpoint"
            raise InputError(f"{self.directory}: expected a directory for steps, found {found}.")
        self._pending: Job[None] | None = None
        self._closed = False
        if jax.distributed.is_initialized():
            all_processes("heartbeat")  # From now on, the others can tell if this process dies.

    def save(self, step: SupportsIndex, state: PyTree, *, overwrite: bool = False) -> None:
        """Starts a save, and returns once ``state`` may be donated or changed.

        Older steps are deleted only after this one is durable. To replace a step that exists takes
        ``overwrite``.
        """
        self.wait()
        group = all_processes("save", self._timeout)
        with group.call():
            if self._closed:
                raise InputError("This Checkpointer is closed. Make a new one to save again.")
            number = _checked_step(step)
            group.run_on_leader("step", None, lambda _: self._check_is_kept(number))
            path = self.directory / str(number)
            save = Save(path, state, group, overwrite=overwrite, detach=True)
        self._pending = Job(lambda: save.write(first=self._make_room, then=self._prune))
        atexit.register(self._log_failure)

    def load(
        self,
        target: PyTree = None,
        *,
        step: SupportsIndex | None = None,
        strict: StrictHandling | str | bool = "raise_all",
    ) -> PyTree:
        """``load_checkpoint`` of a step, by default the newest."""
        self.wait()
        number = None if step is None else _checked_step(step)

        def locate() -> Location:
            steps = directory.steps_in(self.directory)
            wanted = max(steps, default=None) if number is None else number
            if wanted not in steps:
                expected = "a checkpoint" if number is None else f"step {number}"
                found = f"steps {list(steps)}" if steps else "no finished step"
                raise InputError(f"{self.directory}: expected {expected}, found {found}.")
            return steps[wanted]

        return load(locate, target, strict, self._timeout)

    def steps(self) -> list[int]:
        """The finished steps, oldest first."""
        self.wait()
        return list(directory.steps_in(self.directory))

    def latest_step(self) -> int | None:
        """The newest finished step, or None if there is none."""
        return max(self.steps(), default=None)

    def wait(self) -> None:
        """Returns once the last save is durable."""
        job = self._pending
        if job is None:
            return
        # The bar shows only the time that has passed. An interrupt here leaves the save running.
        for _ in progress(itertools.count(), "saving"):
            if job.wait(0.5):
                break
        self._pending = None
        atexit.unregister(self._log_failure)
        job.result()

    def close(self) -> None:
        """Waits, and refuses further saves."""
        self._closed = True
        self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_is_kept(self, step: int) -> None:
        if self.keep is None:
            return
        later = [other for other in directory.own_steps(self.directory) if other > step]
        if len(later) >= self.keep:
            raise InputError(
                f"{self.directory}: step {step} would be deleted at once, since keep is "
                f"{self.keep} and steps {later} are newer. Remove them, or save elsewhere."
            )

    def _make_room(self) -> None:
        if isinstance(self.directory, Path):
            commit.sweep(self.directory, before=math.inf)

    def _prune(self) -> None:
        if self.keep is None:
            return
        steps = directory.own_steps(self.directory)
        try:
            for path in list(steps.values())[: -self.keep]:
                commit.delete(path)
            if len(steps) >= self.keep:
                commit.sweep(self.directory, before=list(steps)[-self.keep])
        except StoreError as error:
            raise StoreError(f"The save is durable, but an older step remains: {error}") from error

    def _log_failure(self) -> None:
        error = self._pending.exception() if self._pending else None
        if error is not None:
            logger.error("A save that nothing waited for has failed: %s", error)


def _checked_step(step: SupportsIndex) -> int:
    """A step may also be an integer array with no axes, such as an optimizer's counter."""
    if getattr(step, "shape", None) == () and hasattr(step, "item"):
        step = step.item()
    return check_count("step", step, 0)
