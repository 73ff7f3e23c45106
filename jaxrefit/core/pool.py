"""The one pool of threads that compares, packs and unpacks.

The compiled loops and zstd release the GIL, so this work spreads over the host's cores. A job never
waits for another job, and so the pool cannot deadlock however many publishers share it.
"""

import functools
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

T = TypeVar("T")

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
THREADS = min(_CORES, 32)


def submit(job: Callable[[], T]) -> Future[T]:
    """Starts a job on the pool."""
    try:
        return _pool(os.getpid()).submit(job)
    except RuntimeError:  # The program is ending, and an upload in the background must finish.
        future: Future[T] = Future()
        future.set_result(job())
        return future


def run_in_order(jobs: Iterable[Callable[[], T]], *, spare: int = 1) -> Generator[T, None, None]:
    """The results of jobs, of which only ``spare`` more than there are threads wait at a time.

    ``jobs`` is read on the caller's thread. No job is still running once this has raised or been
    closed.
    """
    running: deque[Future[T]] = deque()
    try:
        for job in jobs:
            running.append(submit(job))
            del job
            if len(running) > THREADS + spare:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        cancel(running)


def run_all(jobs: Iterable[Callable[[], object]]) -> None:
    """``run_in_order``, for jobs whose results are not needed."""
    for _ in run_in_order(jobs):
        pass


def run_together(jobs: Sequence[Callable[[], T]]) -> list[T]:
    """The results of jobs, on which the caller works too. That spares it a wait for each one.

    No job is still running once this has raised.
    """
    waiting = deque(enumerate(jobs))
    results: dict[int, T] = {}

    def work() -> None:
        try:
            while waiting:
                try:
                    number, job = waiting.popleft()
                except IndexError:  # Another thread has just taken the last one.
                    return
                results[number] = job()
        finally:
            waiting.clear()

    helpers = []
    try:
        for _ in range(min(THREADS, len(jobs)) - 1):
            helpers.append(submit(work))
        work()
    finally:
        waiting.clear()
        cancel(helpers)
    for helper in helpers:
        if not helper.cancelled():
            helper.result()
    return [results[number] for number in range(len(jobs))]


def cancel(futures: Iterable[Future[T]]) -> None:
    """Drops the jobs that have not started, and waits for the others."""
    wait([future for future in futures if not future.cancel()])


@functools.cache  # By process, since a forked child has none of its parent's threads.
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(THREADS, "jaxrefit-codec")
