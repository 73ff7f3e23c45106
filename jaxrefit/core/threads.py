"""Work on other threads, and work on the main thread that Ctrl-C must not cut short."""

import contextlib
import math
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from types import FrameType
from typing import TypeVar

T = TypeVar("T")

_SECONDS_BETWEEN_WAKES = 0.5


class Job(Future[T]):
    """A future that starts at once. ``seen`` tells whether anyone has asked how it ended.

    It runs on ``worker``, or on a thread of its own. A program waits for it before it exits, unless
    it is a ``daemon``. By then an executor refuses new work, so only the outermost job has one.
    That job needs it, since each new thread may leave freed memory behind in another of the
    allocator's arenas.
    """

    def __init__(
        self, work: Callable[[], T], worker: Executor | None = None, *, daemon: bool = False
    ) -> None:
        super().__init__()
        self.seen = False
        self.set_running_or_notify_cancel()
        try:
            if worker is None:
                threading.Thread(None, self._run, "jaxrefit-request", [work], daemon=daemon).start()
            else:
                worker.submit(self._run, work)
        except RuntimeError:  # The program is ending.
            self._run(work)

    def result(self, timeout: float | None = None) -> T:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self.wait(timeout)
        error = super().exception(timeout=0)
        self.seen = True
        return error

    def wait(self, timeout: float | None = None) -> bool:
        """Returns whether the job ended in time.

        A signal that another thread receives does not end a wait. So this one wakes now and then,
        which gives the signal's handler a turn.
        """
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while not self.done():
            left = deadline - time.monotonic()
            if left <= 0:
                return False
            wait([self], min(left, _SECONDS_BETWEEN_WAKES))
        return True

    def _run(self, work: Callable[[], T]) -> None:
        if self.done():  # An executor that could not start a thread still has the job queued.
            return
        try:
            result = work()
        except BaseException as error:
            self.set_exception(error)
        else:
            self.set_result(result)


class Worker:
    """Runs jobs in order on one thread. Until the first, its owner can be copied and pickled."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._executor: Executor | None = None

    def start(self, work: Callable[[], T]) -> Job[T]:
        self._executor = self._executor or ThreadPoolExecutor(1, self._name)
        return Job(work, self._executor)

    def close(self) -> None:
        if self._executor is not None:
            self._executor.shutdown(wait=False)


def in_parallel(
    tasks: Iterable[tuple[int, Callable[[], T]]], budget: int, *, most: int = 16
) -> Generator[T, None, None]:
    """The results of ``(bytes, task)`` pairs, in order.

    At most ``most`` tasks and ``budget`` bytes are under way. Nothing is still running once this
    has raised or been closed, except after Ctrl-C, which must not wait for a stalled request.
    """
    running: deque[tuple[int, Job[T]]] = deque()
    try:
        for size, task in tasks:
            while running and (len(running) == most or size + sum(n for n, _ in running) > budget):
                yield running.popleft()[1].result()
            running.append((size, Job(task, daemon=True)))
        while running:
            yield running.popleft()[1].result()
    except (Exception, GeneratorExit):
        for _, job in running:
            job.wait()
        raise


@contextlib.contextmanager
def deferring_interrupts(defer: bool = True) -> Iterator[None]:
    """Holds Ctrl-C back until the block ends, so that it never leaves weights half written."""
    handler = signal.getsignal(signal.SIGINT)
    if not (defer and callable(handler) and threading.current_thread() is threading.main_thread()):
        yield
        return
    frames: list[FrameType | None] = []
    signal.signal(signal.SIGINT, lambda _, frame: frames.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if frames:
            handler(signal.SIGINT, frames[0])
